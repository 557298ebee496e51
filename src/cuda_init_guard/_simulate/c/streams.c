/* Work is done at once, so streams and events have nothing to wait for. */
#include "simulator.h"
#include <time.h>

enum { LEAST_PRIORITY = 0, GREATEST_PRIORITY = -5, NO_TIMING = 2 };

struct stream { int priority; };
struct event { unsigned flags; double recorded; };

/* The handles 0, 1 and 2 stand for the default streams of the current context. */
static int is_default(const struct stream *stream) { return (size_t)stream <= 2; }
#define ON(stream) (is_default(stream) ? CONTEXT : STARTED)

static int new_stream(struct stream **result, int priority) {
    return GIVE(result, malloc(sizeof **result)) ?: *result ? GIVE(*result, (struct stream){priority}) : OUT_OF_MEMORY;
}

static int new_event(struct event **result, unsigned flags) {
    return GIVE(result, malloc(sizeof **result)) ?: *result ? GIVE(*result, ((struct event){flags, 0})) : OUT_OF_MEMORY;
}

static int destroy(void *handle) { return is_default(handle) ? INVALID_HANDLE : (free(handle), OK); }

static int priorities(int *least, int *greatest) {
    if (least) *least = LEAST_PRIORITY;
    if (greatest) *greatest = GREATEST_PRIORITY;
    return OK;
}

static int record(struct event *event) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    if (event) event->recorded = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
    return event ? OK : INVALID_HANDLE;
}

static int is_timed(const struct event *event) { return event && event->recorded && !(event->flags & NO_TIMING); }

static int elapsed(float *milliseconds, const struct event *from, const struct event *to) {
    return is_timed(from) && is_timed(to) ? GIVE(milliseconds, to->recorded - from->recorded) : INVALID_HANDLE;
}

#define BOTH(name, need, parameters, work) DRIVER(cu##name, need, parameters, work) RUNTIME(cuda##name, need, parameters, work)
BOTH(StreamCreate, CONTEXT, (struct stream **result), new_stream(result, 0))
BOTH(StreamCreateWithPriority, CONTEXT, (struct stream **result, unsigned flags, int priority), new_stream(result, priority))
BOTH(StreamDestroy, STARTED, (struct stream *stream), destroy(stream))
BOTH(StreamGetPriority, ON(stream), (struct stream *stream, int *priority), GIVE(priority, is_default(stream) ? 0 : stream->priority))
BOTH(StreamIsCapturing, ON(stream), (struct stream *stream, int *status), GIVE(status, 0))
BOTH(StreamGetCaptureInfo, ON(stream), (struct stream *stream, int *status), GIVE(status, 0))
BOTH(StreamQuery, ON(stream), (struct stream *stream), check_results())
BOTH(StreamSynchronize, ON(stream), (struct stream *stream), check_results())
BOTH(StreamWaitEvent, ON(stream), (struct stream *stream), OK)
BOTH(EventDestroy, STARTED, (struct event *event), destroy(event))
BOTH(EventRecord, ON(stream), (struct event *event, struct stream *stream), record(event))
BOTH(EventRecordWithFlags, ON(stream), (struct event *event, struct stream *stream), record(event))
BOTH(EventQuery, STARTED, (void), OK)
BOTH(EventSynchronize, STARTED, (void), check_results())
BOTH(EventElapsedTime, STARTED, (float *milliseconds, struct event *from, struct event *to), elapsed(milliseconds, from, to))
BOTH(ProfilerStart, CONTEXT, (void), OK)
BOTH(ProfilerStop, CONTEXT, (void), OK)

DRIVER(cuEventCreate, CONTEXT, (struct event **result, unsigned flags), new_event(result, flags))
DRIVER(cuCtxSynchronize, RESULTS, (void), OK)
DRIVER(cuCtxSynchronize_v2, STARTED, (void), check_results())
DRIVER(cuCtxGetStreamPriorityRange, CONTEXT, (int *least, int *greatest), priorities(least, greatest))
ALSO_NAMED(cuStreamDestroy_v2, cuStreamDestroy) ALSO_NAMED(cuEventDestroy_v2, cuEventDestroy)
ALSO_NAMED(cuEventElapsedTime_v2, cuEventElapsedTime)

RUNTIME(cudaStreamCreateWithFlags, CONTEXT, (struct stream **result), new_stream(result, 0))
RUNTIME(cudaEventCreate, CONTEXT, (struct event **result), new_event(result, 0))
RUNTIME(cudaEventCreateWithFlags, CONTEXT, (struct event **result, unsigned flags), new_event(result, flags))
RUNTIME(cudaDeviceSynchronize, RESULTS, (void), OK)
RUNTIME(cudaDeviceGetStreamPriorityRange, CONTEXT, (int *least, int *greatest), priorities(least, greatest))
ALSO_NAMED(cudaStreamGetCaptureInfo_v2, cudaStreamGetCaptureInfo)

/* Nothing is ever captured, so the mode makes no difference. */
int cudaThreadExchangeStreamCaptureMode(void) { return OK; }
