/* Stand-ins for the runtime calls that start-up code makes. Loaded first, they shadow libcudart's.
   Device memory is host memory, and no kernel ever runs. */
#define _GNU_SOURCE
#include "driver.h"
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(call) do { int code = (call); if (code) return last_error = code; } while (0)
#define NEEDS(pointer) REQUIRE((pointer) ? cuInit(0) : INVALID_VALUE)

static __thread int last_error;
static size_t allocated;

int cudaPeekAtLastError(void) { return last_error; }
int cudaGetLastError(void) { int code = last_error; last_error = OK; return code; }
const char *cudaGetErrorString(int code) { const char *text; cuGetErrorString(code, &text); return text; }
int cudaDriverGetVersion(int *version) { return cuDriverGetVersion(version); }

int cudaGetDeviceCount(int *count) {
    if (count) *count = 0;
    NEEDS(count);
    return cuDeviceGetCount(count);
}

int cudaGetDevice(int *device) { NEEDS(device); if (cuCtxGetDevice(device)) *device = 0; return OK; }

int cudaSetDevice(int device) {
    void *context;
    REQUIRE(cuInit(0));
    REQUIRE(cuDevicePrimaryCtxRetain(&context, device));
    return cuCtxSetCurrent(context);
}

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
    NEEDS(value);
    REQUIRE(cuDeviceGetAttribute(value, attribute, device));
    return OK;
}

/* Where struct cudaDeviceProp keeps each attribute, in CUDA 12 and in CUDA 13. */
static const struct { int attribute, offset[2]; } FIELDS[] = {
    {8, {296, 296}}, {12, {304, 304}}, {10, {308, 308}}, {1, {320, 320}}, {2, {324, 324}},
    {3, {328, 328}}, {4, {332, 332}}, {5, {336, 336}}, {6, {340, 340}}, {7, {344, 344}},
    {75, {360, 360}}, {76, {364, 364}}, {16, {388, 384}}, {33, {584, 568}}, {41, {604, 588}},
    {37, {612, 592}}, {38, {616, 596}}, {39, {624, 604}}, {81, {640, 624}}, {82, {648, 632}},
    {97, {696, 672}},
};

static int fill_properties(char *properties, int device, int cuda13) {
    NEEDS(properties);
    memset(properties, 0, cuda13 ? 1008 : 1032);
    REQUIRE(cuDeviceGetName(properties, 256, device));
    cuDeviceGetUuid((unsigned char *)properties + 256, device);
    cuDeviceTotalMem_v2((size_t *)(properties + 288), device);
    for (size_t i = 0; i < sizeof FIELDS / sizeof *FIELDS; i++)
        cuDeviceGetAttribute((int *)(properties + FIELDS[i].offset[cuda13]), FIELDS[i].attribute, device);
    return OK;
}

int cudaGetDeviceProperties_v2(char *properties, int device) { return fill_properties(properties, device, 0); }

int cudaGetDeviceProperties(char *properties, int device) {
    /* CUDA 11 has the same symbol with a smaller struct, which this would overrun. */
    REQUIRE(dlopen("libcudart.so.11.0", RTLD_LAZY | RTLD_NOLOAD) ? UNSUPPORTED : OK);
    return fill_properties(properties, device, 1);
}

int cudaMemGetInfo(size_t *available, size_t *total) {
    NEEDS(available && total);
    cuDeviceTotalMem_v2(total, 0);
    *available = *total - allocated;
    return OK;
}

/* Each block starts with this header, padded to CUDA's alignment. All cards share one budget. */
enum { HEADER = 512, HOST_MEMORY = 1, DEVICE_MEMORY = 2 };
static struct block { struct block *next; size_t size; int type, device; } *blocks;
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;

static int allocate(void **memory, size_t size, int type) {
    size_t available, total;
    struct block *block;
    NEEDS(memory);
    cudaMemGetInfo(&available, &total);
    REQUIRE(size > available || posix_memalign((void **)&block, HEADER, size + HEADER) ? OUT_OF_MEMORY : OK);
    pthread_mutex_lock(&blocks_lock);
    *block = (struct block){blocks, size, type, 0};
    cudaGetDevice(&block->device);
    blocks = block;
    allocated += size;
    pthread_mutex_unlock(&blocks_lock);
    *memory = (char *)block + HEADER;
    return OK;
}

static struct block **link_to(const void *memory) {
    struct block **link = &blocks;
    while (*link && (size_t)memory - (size_t)*link - HEADER > (*link)->size) link = &(*link)->next;
    return link;
}

int cudaMalloc(void **memory, size_t size) { return allocate(memory, size, DEVICE_MEMORY); }
int cudaMallocHost(void **memory, size_t size) { return allocate(memory, size, HOST_MEMORY); }

int cudaFree(void *memory) {
    REQUIRE(cuInit(0));
    pthread_mutex_lock(&blocks_lock);
    struct block **link = link_to(memory), *block = *link;
    if (block) { *link = block->next; allocated -= block->size; free(block); }
    pthread_mutex_unlock(&blocks_lock);
    REQUIRE(block || !memory ? OK : INVALID_VALUE);
    return OK;
}

struct attributes { int type, device; void *on_device, *on_host; };

int cudaPointerGetAttributes(struct attributes *result, void *memory) {
    NEEDS(result);
    pthread_mutex_lock(&blocks_lock);
    struct block *block = *link_to(memory);
    int type = block ? block->type : 0;
    *result = (struct attributes){type, block ? block->device : -2, block ? memory : NULL, type == DEVICE_MEMORY ? NULL : memory};
    pthread_mutex_unlock(&blocks_lock);
    return OK;
}

/* Nothing is ever read back from a card. Some libraries ignore a refused launch (cumsum in
   torch 2.3 does), and the memory that it should have filled would pass for its result. */
int cudaMemcpy(void *to, const void *from, size_t size) {
    struct attributes source, target;
    NEEDS(!size || (to && from));
    cudaPointerGetAttributes(&source, (void *)from);
    cudaPointerGetAttributes(&target, to);
    REQUIRE(source.type == DEVICE_MEMORY && target.type != DEVICE_MEMORY ? UNSUPPORTED : OK);
    memmove(to, from, size);
    return OK;
}

int cudaMemset(void *to, int byte, size_t size) { NEEDS(!size || to); memset(to, byte, size); return OK; }
int cudaDeviceSynchronize(void) { REQUIRE(cuInit(0)); return OK; }
int cudaStreamIsCapturing(void *stream, int *status) { (void)stream; NEEDS(status); *status = 0; return OK; }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { NEEDS(least && greatest); *least = 0; *greatest = -5; return OK; }
int cudaThreadExchangeStreamCaptureMode(int *mode) { (void)mode; return OK; }

/* Work is done at once, so a stream or an event is only a handle that is never null. */
static int new_handle(void **handle) {
    static size_t handles;
    NEEDS(handle);
    *handle = (void *)(__atomic_add_fetch(&handles, 1, __ATOMIC_RELAXED) << 12);
    return OK;
}

/* A launch reports its failure through cudaGetLastError: unanswered, it would pass for a success. */
static int refuse_launch(void) { REQUIRE(cuInit(0)); return last_error = UNSUPPORTED; }

/* These ignore the arguments that their target does not name. */
#define SAME_AS(function, name) __typeof__(function) name __attribute__((alias(#function)));
SAME_AS(cudaMallocHost, cudaHostAlloc) SAME_AS(cudaFree, cudaFreeHost)
SAME_AS(cudaMemcpy, cudaMemcpyAsync) SAME_AS(cudaMemset, cudaMemsetAsync)
SAME_AS(new_handle, cudaStreamCreate) SAME_AS(new_handle, cudaStreamCreateWithFlags)
SAME_AS(new_handle, cudaStreamCreateWithPriority)
SAME_AS(new_handle, cudaEventCreate) SAME_AS(new_handle, cudaEventCreateWithFlags)
SAME_AS(cudaDeviceSynchronize, cudaStreamSynchronize) SAME_AS(cudaDeviceSynchronize, cudaStreamQuery)
SAME_AS(cudaDeviceSynchronize, cudaStreamWaitEvent) SAME_AS(cudaDeviceSynchronize, cudaStreamDestroy)
SAME_AS(cudaDeviceSynchronize, cudaEventRecord) SAME_AS(cudaDeviceSynchronize, cudaEventRecordWithFlags)
SAME_AS(cudaDeviceSynchronize, cudaEventQuery) SAME_AS(cudaDeviceSynchronize, cudaEventSynchronize)
SAME_AS(cudaDeviceSynchronize, cudaEventDestroy)
SAME_AS(refuse_launch, __cudaPushCallConfiguration) SAME_AS(refuse_launch, cudaGraphLaunch)
SAME_AS(refuse_launch, cudaLaunchKernel) SAME_AS(refuse_launch, cudaLaunchKernel_ptsz)
SAME_AS(refuse_launch, cudaLaunchKernelExC) SAME_AS(refuse_launch, cudaLaunchKernelExC_ptsz)
SAME_AS(refuse_launch, cudaLaunchCooperativeKernel)

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, unsigned long long flags, int *status) {
    return cuGetProcAddress_v2(name, function, (int)version, flags, status);
}
