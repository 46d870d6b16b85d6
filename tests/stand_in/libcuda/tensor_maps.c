/* Tensor maps. The real layout is opaque; this one keeps the arguments for a simulator. */

typedef struct {
    uint64_t address, reserved; /* launchers may clear a bit of the second word */
    uint64_t strides[4];
    uint32_t dims[5], box[5], steps[5];
    uint8_t type, rank, interleave, swizzle, l2, fill, padding[14];
} FakeTensorMap;

_Static_assert(sizeof(FakeTensorMap) == sizeof(CUtensorMap), "a tensor map is 128 bytes");

/* Other launchers pass the 16-byte alignment that the bindings give them. */
static int lax_maps;

void fakeCudaAllowUnalignedMaps(void) { lax_maps = 1; }

CUresult cuTensorMapEncodeTiled(CUtensorMap *out, CUtensorMapDataType type, cuuint32_t rank,
                                void *address, const cuuint64_t *dims, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion l2, CUtensorMapFloatOOBfill fill) {
    static const unsigned item_bytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
    CONTEXT;
    NEED(current->cc >= 90, NOT_SUPPORTED);
    NEED(type <= CU_TENSOR_MAP_DATA_TYPE_TFLOAT32_FTZ,
         NOT_SUPPORTED); /* no packed 4- and 6-bit types */
    int destination_aligned = NUM(out) % 64 == 0;
    VALID(destination_aligned || lax_maps);
    VALID(interleave <= 2 && swizzle <= 6 && l2 <= 3 && fill <= 1);
    VALID(rank >= (interleave ? 3 : 1) && rank <= 5);
    unsigned align = interleave == CU_TENSOR_MAP_INTERLEAVE_32B ? 32 : 16;
    VALID(NUM(address) % align == 0);
    VALID(align == 16 || swizzle == CU_TENSOR_MAP_SWIZZLE_32B);
    VALID(!fill || type >= CU_TENSOR_MAP_DATA_TYPE_FLOAT16);
    FakeTensorMap map = {NUM(address), .type = type, rank, interleave, swizzle, l2, fill};
    for (unsigned i = 0; i < rank; i++) {
        VALID(dims[i] >= 1 && dims[i] <= 1ull << 31);
        VALID(box[i] >= 1 && box[i] <= 256);
        VALID(steps[i] >= 1 && steps[i] <= 8);
        map.dims[i] = dims[i], map.box[i] = box[i], map.steps[i] = steps[i];
        if (i + 1 == rank) break;
        VALID(strides[i] % align == 0 && strides[i] < 1ull << 40);
        map.strides[i] = strides[i];
    }
    unsigned row_bytes = box[0] * item_bytes[type];
    VALID(interleave || row_bytes % 16 == 0);
    VALID(interleave || !swizzle || row_bytes <= 16u << (swizzle < 3 ? swizzle : 3));
    memcpy((void *)out, &map, sizeof map);
    return report("{\"call\":\"tensor_map\",\"address\":%lu,\"rank\":%u}", NUM(address), rank);
}
