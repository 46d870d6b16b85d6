/* A stand-in for the CUDA driver, so that launch code can run without a GPU (Linux only).
 *
 * It enforces the documented rules for contexts, events, graph capture, launches, shared memory,
 * tensor maps and PTX versions, and tells a hook of each load, launch and synchronisation as JSON.
 * The hook's result becomes the call's, so it can record calls, inject errors, or run a launch on
 * the simulator.
 *
 * Device memory is host memory, and all work completes at once, unless the streams are `late`: the
 * hook is then told of their copies and frees too, and does them when it likes.
 * Handles are never freed, and a made-up one crashes.
 * A function that is missing here returns CUDA_ERROR_NOT_SUPPORTED.
 * This file holds what the parts share, and includes them.
 */
#define _GNU_SOURCE
#include <ctype.h>
#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MAX_DEVICES = 8, MAX_PARAMS = 1024, MAX_DEPTH = 16, DEFAULT_SHARED = 48 * 1024 };

struct CUctx_st {
    int device, cc;
};

struct CUstream_st {
    CUcontext ctx;
    CUstreamCaptureStatus capture;
    unsigned flags;
};

struct CUevent_st {
    CUcontext ctx;
    unsigned flags;
    int captured; /* its latest record was on a capturing stream */
    double ms;
};

struct CUgraph_st {
    int is_live;
}; /* the hook keeps its launches */

struct CUgraphExec_st {
    CUgraph graph;
};

struct CUmod_st {
    CUcontext ctx;
    char *ptx;
    int isa, sm, registers;
}; /* ctx is NULL for a library */

struct CUfunc_st {
    CUmodule module;
    char *name;
    unsigned count, bytes, offset[MAX_PARAMS], size[MAX_PARAMS], block[3], cluster[3];
    int static_shared, max_dynamic[MAX_DEVICES], big_cluster, overaligned;
};

struct CUmemPoolHandle_st {
    int device;
};

typedef struct Region {
    char *base;
    size_t bytes;
    int device, owned;
    struct Region *next;
} Region;

static struct CUctx_st contexts[MAX_DEVICES];
static int devices, ready, forked, generation, late, driver_version = CUDA_VERSION;
static int (*hook)(const char *);
static Region *regions;
static CUstream capturing; /* at most one stream at a time */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread CUcontext current, saved[MAX_DEPTH];
static __thread int depth;
static __thread CUstreamCaptureMode capture_mode;
static __thread const char *why = "";

#define OK CUDA_SUCCESS
#define NEED(cond, error)                                    \
    do {                                                     \
        if (!(cond)) return why = #cond, CUDA_ERROR_##error; \
    } while (0)
#define VALID(cond) NEED(cond, INVALID_VALUE)
#define TRY(call)             \
    do {                      \
        CUresult r_ = (call); \
        if (r_) return r_;    \
    } while (0)
#define INIT NEED(ready && !forked, NOT_INITIALIZED)
#define CONTEXT \
    INIT;       \
    NEED(current != NULL, INVALID_CONTEXT)
#define DEVICE(d) \
    INIT;         \
    NEED(d >= 0 && d < devices, INVALID_DEVICE)
/* A call that a graph could not replay ruins the capture in progress. */
#define UNLESS_CAPTURING(cond, error)                                                 \
    do {                                                                              \
        if (capturing && (cond)) {                                                    \
            capturing->capture = CU_STREAM_CAPTURE_STATUS_INVALIDATED;                \
            return why = "not permitted during a capture", CUDA_ERROR_##error;        \
        }                                                                             \
    } while (0)
#define UNCAPTURABLE UNLESS_CAPTURING(1, STREAM_CAPTURE_UNSUPPORTED)
/* A call that only might bear on a graph is allowed to a thread in the relaxed mode. */
#define UNSAFE \
    UNLESS_CAPTURING(capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED, STREAM_CAPTURE_UNSUPPORTED)
#define NEW(p) (*(p) = calloc(1, sizeof **(p)))
#define NUM(p) ((unsigned long)(p))

__attribute__((format(printf, 1, 2))) static CUresult report(const char *format, ...) {
    if (!hook) return OK;
    char *json;
    va_list args;
    va_start(args, format);
    int length = vasprintf(&json, format, args);
    va_end(args);
    NEED(length >= 0, OUT_OF_MEMORY);
    CUresult result = hook(json);
    free(json);
    if (result) why = "refused by the hook";
    return result;
}

void fakeCudaSetHook(int (*f)(const char *)) { hook = f; }

void fakeCudaSetLate(int is_late) { late = is_late; }

/* The log holds one line: the rule behind this thread's latest error. */
CUresult cuLogsDumpToMemory(CUlogIterator *iterator, char *buffer, size_t *size, unsigned flags) {
    if (driver_version < 12090 || flags) return CUDA_ERROR_NOT_SUPPORTED;
    *size = snprintf(buffer, *size, *why ? "%s\n" : "%s", why);
    return OK;
}

#include "contexts.c"
#include "streams.c"
#include "memory.c"
#include "modules.c"
#include "launch.c"
#include "tensor_maps.c"
