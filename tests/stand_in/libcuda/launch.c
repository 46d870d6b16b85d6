/* Launches. */

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction f, void **params, void **extra) {
    STREAM(c->hStream);
    NEED(f && (!f->module->ctx || f->module->ctx == ctx), INVALID_HANDLE);
    unsigned grid[] = {c->gridDimX, c->gridDimY, c->gridDimZ},
             block[] = {c->blockDimX, c->blockDimY, c->blockDimZ};
    VALID(grid[0] && grid[1] && grid[2] && block[0] && block[1] && block[2]);
    VALID(grid[0] <= 0x7fffffff && grid[1] <= 65535 && grid[2] <= 65535);
    VALID(block[0] <= 1024 && block[1] <= 1024 && block[2] <= 64 &&
          block[0] * block[1] * block[2] <= 1024);
    VALID(!f->block[0] || !memcmp(block, f->block, sizeof block));
    VALID(c->sharedMemBytes <= (unsigned)f->max_dynamic[ctx->device]);
    unsigned cluster[3] = {f->cluster[0] ?: 1, f->cluster[1] ?: 1, f->cluster[2] ?: 1};
    int overlap = 0;
    for (unsigned i = 0; i < c->numAttrs; i++) {
        if (c->attrs[i].id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
            memcpy(cluster, &c->attrs[i].value, sizeof cluster);
        if (c->attrs[i].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
            overlap = c->attrs[i].value.programmaticStreamSerializationAllowed;
    }
    NEED(!f->cluster[0] || !memcmp(cluster, f->cluster, sizeof cluster), INVALID_CLUSTER_SIZE);
    for (int i = 0; i < 3; i++) NEED(cluster[i] && grid[i] % cluster[i] == 0, INVALID_CLUSTER_SIZE);
    NEED(1.0 * cluster[0] * cluster[1] * cluster[2] <= (ctx->cc < 90     ? 1
                                                        : f->big_cluster ? 16
                                                                         : 8),
         INVALID_CLUSTER_SIZE);
    VALID(!(params && extra));
    unsigned char *packed = NULL;
    size_t packed_bytes = 0;
    for (; extra && *extra != CU_LAUNCH_PARAM_END; extra += 2) {
        VALID(*extra == CU_LAUNCH_PARAM_BUFFER_POINTER || *extra == CU_LAUNCH_PARAM_BUFFER_SIZE);
        if (*extra == CU_LAUNCH_PARAM_BUFFER_POINTER)
            packed = extra[1];
        else
            packed_bytes = *(size_t *)extra[1];
    }
    NEED(!(packed && f->overaligned),
         NOT_SUPPORTED); /* such offsets differ between architectures */
    VALID(!f->count || params || (packed && packed_bytes == f->bytes));
    if (!hook) return OK;
    char list[2 * f->bytes + 3 * f->count + 1], *end = list; /* one hex string per parameter */
    *end = 0;
    for (unsigned i = 0; i < f->count; i++) {
        unsigned char *value = params ? params[i] : packed + f->offset[i];
        end = stpcpy(end, i ? ",\"" : "\"");
        for (unsigned j = 0; j < f->size[i]; j++) end += sprintf(end, "%02x", value[j]);
        end = stpcpy(end, "\"");
    }
    return report(
        "{\"call\":\"launch\",\"kernel\":\"%s\",\"device\":%d,\"stream\":%lu,\"grid\":[%u,%u,%u],"
        "\"block\":[%u,%u,%u],\"cluster\":[%u,%u,%u],\"shared\":%u,\"overlap\":%d,\"module\":%lu,"
        "\"params\":[%s]}",
        f->name, ctx->device, NUM(c->hStream), grid[0], grid[1], grid[2], block[0], block[1],
        block[2], cluster[0], cluster[1], cluster[2], c->sharedMemBytes, overlap, NUM(f->module),
        list);
}

CUresult cuLaunchKernel(CUfunction f, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                        unsigned by, unsigned bz, unsigned shared, CUstream s, void **params,
                        void **extra) {
    return cuLaunchKernelEx(&(CUlaunchConfig){gx, gy, gz, bx, by, bz, shared, s}, f, params, extra);
}
