/* Error codes in words, and the errors that are the simulator's own limits. */
#include "simulator.h"
#include "gpus.h"

static const struct { int code; const char *driver_name, *runtime_name, *text; } ERRORS[] = {
    {0, "CUDA_SUCCESS", "cudaSuccess", "no error"},
    {1, "CUDA_ERROR_INVALID_VALUE", "cudaErrorInvalidValue", "invalid argument"},
    {2, "CUDA_ERROR_OUT_OF_MEMORY", "cudaErrorMemoryAllocation", "out of memory"},
    {3, "CUDA_ERROR_NOT_INITIALIZED", "cudaErrorInitializationError", "initialization error"},
    {4, "CUDA_ERROR_DEINITIALIZED", "cudaErrorCudartUnloading", "driver shutting down"},
    {100, "CUDA_ERROR_NO_DEVICE", "cudaErrorNoDevice", "no CUDA-capable device is detected"},
    {101, "CUDA_ERROR_INVALID_DEVICE", "cudaErrorInvalidDevice", "invalid device ordinal"},
    {201, "CUDA_ERROR_INVALID_CONTEXT", "cudaErrorDeviceUninitialized", "invalid device context"},
    {400, "CUDA_ERROR_INVALID_HANDLE", "cudaErrorInvalidResourceHandle", "invalid resource handle"},
    {500, "CUDA_ERROR_NOT_FOUND", "cudaErrorSymbolNotFound", "named symbol not found"},
    {600, "CUDA_ERROR_NOT_READY", "cudaErrorNotReady", "device not ready"},
    {712, "CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED", "cudaErrorHostMemoryAlreadyRegistered",
     "part or all of the requested memory range is already mapped"},
    {713, "CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED", "cudaErrorHostMemoryNotRegistered",
     "pointer does not correspond to a registered memory region"},
    {801, "CUDA_ERROR_NOT_SUPPORTED", "cudaErrorNotSupported", "operation not supported"},
    {999, "CUDA_ERROR_UNKNOWN", "cudaErrorUnknown", "unknown error"},
};

static __thread int last_error;
static __thread char last_limit[2 * NAME_SIZE];
static char *_Atomic skipped;

int keep_error(int code) { return code ? last_error = code : OK; }

int refuse(const char *what) {
    witness_limit(what);
    snprintf(last_limit, sizeof last_limit, "%s is " UNSUPPORTED_TEXT, what);
    return UNSUPPORTED;
}

/* Some libraries ignore a refused launch (cumsum in torch 2.3 does), and the memory that it should
   have filled would pass for its result. So, as after a fault on a real GPU, all later work fails. */
int skip_work(const char *what) {
    if (!skipped) skipped = strdup(what);
    return refuse(what);
}

int check_results(void) {
    if (!skipped) return OK;
    snprintf(last_limit, sizeof last_limit, "%s is " UNSUPPORTED_TEXT ", and no later result can be trusted", skipped);
    return UNSUPPORTED;
}

static int row_of(int code) {
    for (size_t row = 0; row < LENGTH(ERRORS); row++)
        if (ERRORS[row].code == code) return row;
    return -1;
}

static const char *text_of(int code) {
    return code == UNSUPPORTED && *last_limit ? last_limit : row_of(code) < 0 ? NULL : ERRORS[row_of(code)].text;
}

int cuGetErrorString(int code, const char **text) { return GIVE(text, text_of(code)) ?: *text ? OK : INVALID_VALUE; }

int cuGetErrorName(int code, const char **name) {
    return GIVE(name, row_of(code) < 0 ? NULL : ERRORS[row_of(code)].driver_name) ?: *name ? OK : INVALID_VALUE;
}

const char *cudaGetErrorString(int code) { return text_of(code) ?: "unrecognized error code"; }
const char *cudaGetErrorName(int code) { return row_of(code) < 0 ? "unrecognized error code" : ERRORS[row_of(code)].runtime_name; }
int cudaPeekAtLastError(void) { return runtime_failure ?: last_error; }
int cudaGetLastError(void) { int code = cudaPeekAtLastError(); last_error = OK; return code; }

/* torch asks for the driver's log, to add to its errors. This driver writes none. */
int cuLogsRegisterCallback(void *callback, void *data, void **handle) { return handle ? GIVE(handle, callback) : OK; }
int cuLogsUnregisterCallback(void) { return OK; }

/* The profiler asks CUPTI first, and goes on without the GPUs if that fails. Left to find the
   failure by itself, CUPTI 13.2 recurses without end. */
int cuptiSubscribe(void) { return 15; }
int cuptiGetResultString(int code, const char **text) { return GIVE(text, "CUPTI_ERROR_NOT_INITIALIZED"); }
ALSO_NAMED(cuptiSubscribe_v2, cuptiSubscribe) ALSO_NAMED(cuptiGetVersion, cuptiSubscribe)

/* For the Python side. */
int simulated_limit(const char *what) { return refuse(what); }
