/* Tensor maps. The real layout is opaque; this one keeps the arguments for a simulator. */

typedef struct {
    uint64_t address, reserved; /* launchers may clear a bit of the second word */
    uint64_t strides[4];
    uint32_t dims[5], box[5], steps[5];
    uint8_t type, rank, interleave, swizzle, l2, fill;
    int16_t lower[3], upper[3]; /* im2col's corners; its box is channels and pixels */
    uint16_t im2col;
} FakeTensorMap;

_Static_assert(sizeof(FakeTensorMap) == sizeof(CUtensorMap), "a tensor map is 128 bytes");

/* Other launchers pass the 16-byte alignment that the bindings give them. */
static int lax_maps;

void fakeCudaAllowUnalignedMaps(void) { lax_maps = 1; }

/* The rules that both kinds of map share. `map` holds the box already. */
static CUresult encode_map(CUtensorMap *out, FakeTensorMap map, CUtensorMapDataType type,
                           cuuint32_t rank, void *address, const cuuint64_t *dims,
                           const cuuint64_t *strides, const cuuint32_t *steps,
                           CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                           CUtensorMapL2promotion l2, CUtensorMapFloatOOBfill fill) {
    static const unsigned item_bytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
    int padded_fp4 = type == CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B;
    NEED(current->cc >= (padded_fp4 ? 100 : 90), NOT_SUPPORTED);
    NEED(type <= CU_TENSOR_MAP_DATA_TYPE_TFLOAT32_FTZ || padded_fp4,
         NOT_SUPPORTED); /* no other packed type */
    int destination_aligned = NUM(out) % 64 == 0;
    VALID(destination_aligned || lax_maps);
    VALID(interleave <= 2 && swizzle <= 6 && l2 <= 3 && fill <= 1);
    unsigned align = interleave == CU_TENSOR_MAP_INTERLEAVE_32B || padded_fp4 ? 32 : 16;
    VALID(NUM(address) % align == 0);
    VALID(interleave != CU_TENSOR_MAP_INTERLEAVE_32B || swizzle == CU_TENSOR_MAP_SWIZZLE_32B);
    VALID(!fill || (type >= CU_TENSOR_MAP_DATA_TYPE_FLOAT16 && !padded_fp4));
    VALID(!padded_fp4 || (dims[0] % 128 == 0 && map.box[0] == 128));
    map.address = NUM(address), map.type = type, map.rank = rank, map.interleave = interleave;
    map.swizzle = swizzle, map.l2 = l2, map.fill = fill;
    for (unsigned i = 0; i < rank; i++) {
        VALID(dims[i] >= 1 && dims[i] <= 1ull << 31);
        VALID(steps[i] >= 1 && steps[i] <= 8);
        map.dims[i] = dims[i], map.steps[i] = steps[i];
        if (i + 1 == rank) break;
        VALID(strides[i] % align == 0 && strides[i] < 1ull << 40);
        map.strides[i] = strides[i];
    }
    unsigned row_bytes = map.box[0] * (padded_fp4 ? 1 : item_bytes[type]);
    VALID(interleave || row_bytes % 16 == 0);
    VALID(interleave || !swizzle || row_bytes <= 16u << (swizzle < 3 ? swizzle : 3));
    memcpy((void *)out, &map, sizeof map);
    return report("{\"call\":\"tensor_map\",\"address\":%lu,\"rank\":%u}", NUM(address), rank);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *out, CUtensorMapDataType type, cuuint32_t rank,
                                void *address, const cuuint64_t *dims, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion l2, CUtensorMapFloatOOBfill fill) {
    CONTEXT;
    VALID(rank >= (interleave ? 3 : 1) && rank <= 5);
    FakeTensorMap map = {0};
    for (unsigned i = 0; i < rank; i++) {
        VALID(box[i] >= 1 && box[i] <= 256);
        map.box[i] = box[i];
    }
    return encode_map(out, map, type, rank, address, dims, strides, steps, interleave, swizzle, l2,
                      fill);
}

/* The corners come width first, like the other arrays, though cuda.h writes them {D, H, W}. */
CUresult cuTensorMapEncodeIm2col(CUtensorMap *out, CUtensorMapDataType type, cuuint32_t rank,
                                 void *address, const cuuint64_t *dims, const cuuint64_t *strides,
                                 const int *lower, const int *upper, cuuint32_t channels,
                                 cuuint32_t pixels, const cuuint32_t *steps,
                                 CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                 CUtensorMapL2promotion l2, CUtensorMapFloatOOBfill fill) {
    CONTEXT;
    VALID(rank >= 3 && rank <= 5);
    VALID(channels >= 1 && channels <= 256);
    VALID(pixels >= 1 && pixels <= 1024);
    FakeTensorMap map = {.box = {channels, pixels}, .im2col = 1};
    int limit = rank == 3 ? 32768 : rank == 4 ? 128 : 16;
    for (unsigned i = 0; i < rank - 2; i++) {
        VALID(lower[i] >= -limit && lower[i] < limit && upper[i] >= -limit && upper[i] < limit);
        VALID(lower[i] < (int64_t)dims[i + 1] + upper[i]);
        map.lower[i] = lower[i], map.upper[i] = upper[i];
    }
    return encode_map(out, map, type, rank, address, dims, strides, steps, interleave, swizzle, l2,
                      fill);
}
