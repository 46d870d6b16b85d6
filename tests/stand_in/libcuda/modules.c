/* Modules, libraries and functions. */

static int newest_isa(int v) { /* PTX ISA version times ten */
    return v >= 13000   ? 90 + (v - 13000) / 10
           : v >= 12070 ? 79 + (v - 12000) / 10
           : v >= 12060 ? 85
           : v >= 12000 ? 80 + (v - 12000) / 10
                        : 78;
}

/* For the hook, while it is told of a load: a cubin's PTX, and the registers that the code uses. */
void fakeCudaDescribe(CUmodule m, const char *ptx, int registers) {
    m->ptx = strdup(ptx);
    m->registers = registers;
}

static CUresult parse_module(CUmodule m, const char *image, int cc) {
    int is_cubin = !strncmp(image, "\177ELF", 4);
    TRY(report("{\"call\":\"load\",\"kind\":\"%s\",\"image\":%lu,\"module\":%lu}",
               is_cubin ? "cubin" : "ptx", NUM(image), NUM(m)));
    if (!m->ptx && is_cubin) return OK;
    m->ptx = m->ptx ?: strdup(image);
    for (char *c = m->ptx; (c = strstr(c, "//"));) memset(c, ' ', strcspn(c, "\n"));
    int major, minor, sm;
    char suffix, *version = strstr(m->ptx, ".version"), *target = strstr(m->ptx, ".target");
    NEED(version && sscanf(version, ".version %d.%d", &major, &minor) == 2, INVALID_PTX);
    NEED(target && sscanf(target, ".target sm_%d%c", &sm, &suffix) == 2, INVALID_PTX);
    m->isa = major * 10 + minor;
    m->sm = sm;
    NEED(is_cubin || m->isa <= newest_isa(driver_version), UNSUPPORTED_PTX_VERSION);
    int target_fits_device =
        suffix == 'a' ? sm == cc : sm <= cc && (suffix != 'f' || sm / 10 == cc / 10);
    NEED(!cc || target_fits_device, INVALID_PTX);
    NEED(!cc || !is_cubin || sm / 10 == cc / 10, NO_BINARY_FOR_GPU);
    return OK;
}

static CUresult load(CUmodule *out, CUcontext ctx, const void *image, unsigned n,
                     CUjit_option *keys, void **values) {
    char *log = NULL;
    size_t room = 0;
    for (unsigned i = 0; i < n; i++) {
        if (keys[i] == CU_JIT_ERROR_LOG_BUFFER) log = values[i];
        if (keys[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES) room = (unsigned)NUM(values[i]);
    }
    NEW(out)->ctx = ctx;
    CUresult result = parse_module(*out, image, ctx ? ctx->cc : 0);
    if (result && log) snprintf(log, room, "fake JIT: %s", why);
    return result;
}

CUresult cuModuleLoadDataEx(CUmodule *m, const void *image, unsigned n, CUjit_option *keys,
                            void **values) {
    CONTEXT;
    return load(m, current, image, n, keys, values);
}

CUresult cuModuleLoadData(CUmodule *m, const void *image) {
    return cuModuleLoadDataEx(m, image, 0, NULL, NULL);
}

/* A launcher may unload its modules long after the GPUs were configured away. */
CUresult cuModuleUnload(CUmodule m) { return report("{\"call\":\"unload\"}"); }

static CUresult parse_entry(CUfunction f) {
    char *p = f->module->ptx, name[1024], *q, *rest;
    int used = 0;
    while ((p = strstr(p, ".entry")) &&
           (sscanf(p, ".entry %1023[^( \t\n] %n", name, &used) < 1 || strcmp(name, f->name)))
        p++;
    NEED(p != NULL, NOT_FOUND);
    char *head = strndupa(p + used, strcspn(p + used, "{")), *close = strchr(head, ')');
    if ((q = strstr(head, ".reqntid")))
        f->block[1] = f->block[2] = 1,
        sscanf(q + 8, "%u ,%u ,%u", f->block, f->block + 1, f->block + 2);
    if ((q = strstr(head, ".reqnctapercluster")))
        f->cluster[1] = f->cluster[2] = 1,
        sscanf(q + 18, "%u ,%u ,%u", f->cluster, f->cluster + 1, f->cluster + 2);
    if (close) *close = 0;
    for (p = strtok_r(head, ",", &rest); p && strstr(p, ".param"); p = strtok_r(NULL, ",", &rest)) {
        unsigned bits = 0, align = 0, length = 1;
        for (q = p; !bits && (q = strchr(q, '.'));
             q++) /* an .align after the type is the pointee's */
            if (sscanf(q, ".align %u", &align) < 1) sscanf(q, ".%*1[busf]%u", &bits);
        if ((q = strchr(p, '['))) length = atoi(q + 1);
        NEED(bits >= 8 && f->count < MAX_PARAMS, INVALID_PTX);
        align = align ?: bits / 8;
        f->overaligned |= align > 16;
        f->offset[f->count] = (f->bytes + align - 1) / align * align;
        f->size[f->count] = bits / 8 * length;
        f->bytes = f->offset[f->count] + f->size[f->count];
        f->count++;
    }
    NEED(f->bytes <= (f->module->sm < 70     ? 4096
                      : f->module->isa >= 81 ? 32764
                                             : 4352),
         INVALID_PTX);
    for (p = f->module->ptx; (p = strstr(p, ".shared"));
         p++) /* counts every sized byte array in the module */
        if (sscanf(p, ".shared .align %*u .b8 %*[^[;][%d", &used) == 1) f->static_shared += used;
    NEED(f->static_shared <= DEFAULT_SHARED, INVALID_PTX);
    return OK;
}

CUresult cuModuleGetFunction(CUfunction *out, CUmodule m, const char *name) {
    INIT;
    CUfunction f = NEW(out);
    f->module = m;
    f->name = strdup(name);
    if (m->ptx) TRY(parse_entry(f));
    for (int d = 0; d < devices; d++) f->max_dynamic[d] = DEFAULT_SHARED - f->static_shared;
    return OK;
}

CUresult cuLibraryLoadData(CUlibrary *lib, const void *image, CUjit_option *keys, void **values,
                           unsigned n, CUlibraryOption *lib_keys, void **lib_values,
                           unsigned lib_n) {
    INIT;
    return load((CUmodule *)lib, NULL, image, n, keys, values);
}

CUresult cuLibraryUnload(CUlibrary lib) { return cuModuleUnload((CUmodule)lib); }

CUresult cuLibraryGetKernel(CUkernel *k, CUlibrary lib, const char *name) {
    return cuModuleGetFunction((CUfunction *)k, (CUmodule)lib, name);
}

CUresult cuKernelGetFunction(CUfunction *f, CUkernel k) {
    CONTEXT;
    *f = (CUfunction)k;
    return OK;
}

CUresult cuKernelGetAttribute(int *out, CUfunction_attribute which, CUkernel k, CUdevice d) {
    DEVICE(d);
    CUfunction f = (CUfunction)k;
    *out = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK           ? 1024
           : which == CU_FUNC_ATTRIBUTE_NUM_REGS                      ? f->module->registers ?: 32
           : which == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES             ? f->static_shared
           : which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ? f->max_dynamic[d]
                                                                      : 0;
    return OK;
}

CUresult cuKernelSetAttribute(CUfunction_attribute which, int value, CUkernel k, CUdevice d) {
    DEVICE(d);
    CUfunction f = (CUfunction)k;
    if (which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
        VALID(value >= 0 && value <= opt_in_shared(contexts[d].cc) - f->static_shared);
        f->max_dynamic[d] = value;
    } else if (which == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) {
        f->big_cluster = value;
    } else {
        VALID(which == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT && value >= -1 &&
              value <= 100);
    }
    return report("{\"call\":\"attribute\",\"kernel\":\"%s\",\"which\":%d,\"value\":%d}", f->name,
                  which, value);
}

CUresult cuFuncGetAttribute(int *out, CUfunction_attribute which, CUfunction f) {
    CONTEXT;
    return cuKernelGetAttribute(out, which, (CUkernel)f, (f->module->ctx ?: current)->device);
}

CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute which, int value) {
    CONTEXT;
    return cuKernelSetAttribute(which, value, (CUkernel)f, (f->module->ctx ?: current)->device);
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction f, int threads,
                                                     size_t shared) {
    CONTEXT;
    *blocks = 1;
    return OK;
}

CUresult cuFuncSetCacheConfig(CUfunction f, CUfunc_cache config) {
    CONTEXT;
    return OK;
}
