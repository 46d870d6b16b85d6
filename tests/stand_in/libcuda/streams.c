/* Streams and events. Handles 0, 1 and 2 are the current context's default streams. */

static int created(CUstream s) { return NUM(s) > 2; }

CUresult cuStreamCreate(CUstream *s, unsigned flags) {
    CONTEXT;
    NEW(s)->ctx = current;
    (*s)->flags = flags;
    return OK;
}

CUresult cuStreamCreateWithPriority(CUstream *s, unsigned flags, int priority) {
    return cuStreamCreate(s, flags);
}

CUresult cuStreamDestroy(CUstream s) {
    INIT;
    NEED(created(s), INVALID_HANDLE);
    s->ctx = NULL;
    return OK;
}

CUresult cuStreamGetCtx(CUstream s, CUcontext *c) {
    INIT;
    *c = created(s) ? s->ctx : current;
    NEED(*c != NULL, INVALID_CONTEXT);
    return OK;
}

/* For the hook: the stream's GPU, and whether it takes turns with the legacy stream. */
int fakeCudaStreamDevice(CUstream s) { return (created(s) ? s->ctx : current)->device; }

int fakeCudaStreamBlocks(CUstream s) { return !created(s) || !(s->flags & CU_STREAM_NON_BLOCKING); }

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CUstreamCaptureMode previous = capture_mode;
    capture_mode = *mode;
    *mode = previous;
    return OK;
}

/* Work on the legacy stream would depend on that of a blocking stream. */
static int joins_capture(CUstream s, CUcontext ctx) {
    return capturing && NUM(s) < 2 && capturing->ctx == ctx &&
           !(capturing->flags & CU_STREAM_NON_BLOCKING);
}

#define STREAM(s)                 \
    CUcontext ctx;                \
    TRY(cuStreamGetCtx(s, &ctx)); \
    UNLESS_CAPTURING(joins_capture(s, ctx), STREAM_CAPTURE_IMPLICIT)

CUresult cuStreamGetCtx_v2(CUstream s, CUcontext *c, CUgreenCtx *g) {
    if (g) *g = NULL;
    return cuStreamGetCtx(s, c);
}

CUresult cuStreamIsCapturing(CUstream s, CUstreamCaptureStatus *out) {
    CUcontext ctx;
    TRY(cuStreamGetCtx(s, &ctx));
    NEED(!joins_capture(s, ctx), STREAM_CAPTURE_IMPLICIT);
    *out = created(s) ? s->capture : 0;
    return OK;
}

CUresult cuStreamBeginCapture(CUstream s, CUstreamCaptureMode mode) {
    STREAM(s);
    NEED(created(s), STREAM_CAPTURE_UNSUPPORTED);
    s->capture = CU_STREAM_CAPTURE_STATUS_ACTIVE;
    capturing = s;
    return report("{\"call\":\"begin capture\",\"stream\":%lu}", NUM(s));
}

CUresult cuStreamEndCapture(CUstream s, CUgraph *graph) {
    STREAM(s);
    NEED(created(s) && s->capture, ILLEGAL_STATE);
    int intact = s->capture == CU_STREAM_CAPTURE_STATUS_ACTIVE;
    s->capture = CU_STREAM_CAPTURE_STATUS_NONE;
    *graph = NULL;
    capturing = NULL;
    NEED(intact, STREAM_CAPTURE_INVALIDATED);
    NEW(graph)->is_live = 1;
    return report("{\"call\":\"end capture\",\"stream\":%lu,\"graph\":%lu}", NUM(s), NUM(*graph));
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *out, CUgraph graph, unsigned long long flags) {
    CONTEXT;
    VALID(graph && graph->is_live);
    NEW(out)->graph = graph;
    return OK;
}

CUresult cuGraphDestroy(CUgraph graph) {
    VALID(graph && graph->is_live);
    graph->is_live = 0;
    return OK;
}

CUresult cuGraphExecDestroy(CUgraphExec ready) {
    VALID(ready && ready->graph);
    ready->graph = NULL;
    return OK;
}

CUresult cuGraphLaunch(CUgraphExec ready, CUstream s) {
    STREAM(s);
    VALID(ready && ready->graph);
    UNLESS_CAPTURING(s == capturing, STREAM_CAPTURE_UNSUPPORTED);
    return report("{\"call\":\"replay\",\"stream\":%lu,\"graph\":%lu}", NUM(s), NUM(ready->graph));
}

CUresult cuStreamSynchronize(CUstream s) {
    STREAM(s);
    UNCAPTURABLE;
    return report("{\"call\":\"sync\",\"stream\":%lu}", NUM(s));
}

CUresult cuStreamWaitEvent(CUstream s, CUevent e, unsigned flags) {
    STREAM(s);
    UNLESS_CAPTURING(s == capturing && !e->captured, STREAM_CAPTURE_ISOLATION);
    return report("{\"call\":\"wait\",\"stream\":%lu,\"event\":%lu}", NUM(s), NUM(e));
}

CUresult cuEventCreate(CUevent *e, unsigned flags) {
    CONTEXT;
    NEW(e)->ctx = current;
    (*e)->flags = flags;
    return OK;
}

CUresult cuEventDestroy(CUevent e) {
    INIT;
    return OK;
}

CUresult cuEventSynchronize(CUevent e) {
    INIT;
    return report("{\"call\":\"sync\",\"event\":%lu}", NUM(e));
}

static CUresult passed(CUevent e) {
    return late ? report("{\"call\":\"query\",\"event\":%lu}", NUM(e)) : OK;
}

CUresult cuEventQuery(CUevent e) {
    INIT;
    UNLESS_CAPTURING(e->captured, CAPTURED_EVENT);
    UNSAFE;
    return passed(e);
}

/* The stream has reached the event. */
void fakeCudaStamp(CUevent e) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    e->ms = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

CUresult cuEventElapsedTime(float *ms, CUevent a, CUevent b) {
    TRY(passed(a));
    TRY(passed(b));
    NEED(a->ms && b->ms && !((a->flags | b->flags) & CU_EVENT_DISABLE_TIMING), INVALID_HANDLE);
    *ms = b->ms - a->ms;
    return OK;
}

CUresult cuEventRecord(CUevent e, CUstream s) {
    STREAM(s);
    NEED(e->ctx == ctx, INVALID_HANDLE);
    e->captured = capturing && s == capturing;
    if (!late) fakeCudaStamp(e);
    return report("{\"call\":\"record\",\"stream\":%lu,\"event\":%lu}", NUM(s), NUM(e));
}
