/* Stand-in for libcuda.so.1: it freezes the device list at cuInit and refuses a forked child. */
#include "cards.h"
#include "driver.h"
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#define ALSO_NAMED(name, function) __typeof__(function) name __attribute__((alias(#function)))
#define REQUIRE(call) do { int code = (call); if (code) return code; } while (0)

static pid_t started_by;
static int visible[MAX_CARDS], visible_count;
static char context_active[MAX_CARDS]; /* A context handle is the address of its flag. */
static __thread char *current_context;

static int card_with_uuid_prefix(const char *prefix) {
    int found = -1;
    for (int card = 0; card < card_count; card++) {
        char uuid[41];
        card_uuid_text(card, uuid);
        if (strncmp(uuid, prefix, strlen(prefix))) continue;
        if (found >= 0) return -1;
        found = card;
    }
    return found;
}

/* Fastest first, unless CUDA_DEVICE_ORDER asks for the bus order. */
static void order_cards(int order[MAX_CARDS]) {
    const char *wanted = getenv("CUDA_DEVICE_ORDER");
    int by_bus = wanted && !strcmp(wanted, "PCI_BUS_ID");
    for (int card = 0; card < card_count; card++) {
        int place = card, speed = cards[card].major * 100 + cards[card].minor;
        for (; !by_bus && place && cards[order[place - 1]].major * 100 + cards[order[place - 1]].minor < speed; place--)
            order[place] = order[place - 1];
        order[place] = card;
    }
}

/* An invalid entry ends the list, and a repeated one empties it. */
static void freeze_device_list(void) {
    int order[MAX_CARDS];
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    order_cards(order);
    if (!list) {
        memcpy(visible, order, card_count * sizeof *order);
        visible_count = card_count;
        return;
    }
    char *copy = strdup(list), *rest = copy, *entry, *end;
    int by_uuid = !strncmp(list, "GPU-", 4);
    while ((entry = strsep(&rest, ","))) {
        long index = strtol(entry, &end, 10);
        int card = by_uuid ? (strncmp(entry, "GPU-", 4) ? -1 : card_with_uuid_prefix(entry))
                           : (end == entry || index < 0 || index >= card_count ? -1 : order[index]);
        if (card < 0) break;
        int repeated = 0;
        for (int i = 0; i < visible_count; i++) repeated |= visible[i] == card;
        if (repeated) { visible_count = 0; break; }
        visible[visible_count++] = card;
    }
    free(copy);
}

static void start(void) { freeze_device_list(); started_by = getpid(); }
static int state(void) { return started_by != getpid() ? NOT_INITIALIZED : visible_count ? OK : NO_DEVICE; }

static int check(const void *result, int device) {
    REQUIRE(state());
    if (!result) return INVALID_VALUE;
    return device < 0 || device >= visible_count ? INVALID_DEVICE : OK;
}

int cuInit(unsigned flags) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (flags) return INVALID_VALUE;
    pthread_once(&once, start);
    return state();
}

int cuDriverGetVersion(int *version) { if (!version) return INVALID_VALUE; *version = CUDA_VERSION; return OK; }
int cuDeviceGetCount(int *count) { REQUIRE(check(count, 0)); *count = visible_count; return OK; }
int cuDeviceGet(int *handle, int device) { REQUIRE(check(handle, device)); *handle = device; return OK; }
int cuDeviceGetUuid(unsigned char *uuid, int device) { REQUIRE(check(uuid, device)); card_uuid(visible[device], uuid); return OK; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { REQUIRE(check(bytes, device)); *bytes = CARD_MEMORY; return OK; }
ALSO_NAMED(cuDeviceGetUuid_v2, cuDeviceGetUuid);
ALSO_NAMED(cuDeviceTotalMem, cuDeviceTotalMem_v2);

int cuDeviceGetName(char *name, int size, int device) {
    REQUIRE(check(name, device));
    if (size <= 0) return INVALID_VALUE;
    card_name(visible[device], name, size);
    return OK;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    REQUIRE(check(value, device));
    const int card = visible[device], known[][2] = {
        {1, 1024}, {2, 1024}, {3, 1024}, {4, 64},          /* threads in a block */
        {5, 2147483647}, {6, 65535}, {7, 65535},           /* blocks in a grid */
        {8, 49152}, {81, 233472}, {97, 232448},            /* shared memory */
        {12, 65536}, {82, 65536},                          /* registers */
        {10, 32}, {16, 132}, {39, 2048},                   /* warp size, multiprocessors, their threads */
        {13, 1980000}, {36, 2619000},                      /* clocks */
        {37, 5120}, {38, 52428800}, {41, 1},               /* bus width, L2 cache, unified addressing */
        {18, 0}, {20, 0},                                  /* integrated, compute mode */
        {33, card + 1}, {34, 0}, {50, 0},                  /* PCI address */
        {75, cards[card].major}, {76, cards[card].minor},
    };
    for (size_t i = 0; i < sizeof known / sizeof *known; i++)
        if (known[i][0] == attribute) { *value = known[i][1]; return OK; }
    return UNSUPPORTED;
}

int cuDeviceComputeCapability(int *major, int *minor, int device) {
    REQUIRE(cuDeviceGetAttribute(major, 75, device));
    return cuDeviceGetAttribute(minor, 76, device);
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    REQUIRE(check(context, device));
    context_active[device] = 1;
    *context = &context_active[device];
    return OK;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    REQUIRE(check(active, device));
    if (flags) *flags = 0;
    *active = context_active[device];
    return OK;
}

int cuDevicePrimaryCtxRelease(int device) { return check(&device, device); }
ALSO_NAMED(cuDevicePrimaryCtxRelease_v2, cuDevicePrimaryCtxRelease);
int cuCtxSetCurrent(void *context) { REQUIRE(state()); current_context = context; return OK; }
int cuCtxGetCurrent(void **context) { REQUIRE(check(context, 0)); *context = current_context; return OK; }

int cuCtxGetDevice(int *device) {
    REQUIRE(check(device, 0));
    if (!current_context) return 201; /* CUDA_ERROR_INVALID_CONTEXT */
    *device = (int)(current_context - context_active);
    return OK;
}

static int describe(int code, const char **result, int column) {
    static const struct { int code; const char *words[2]; } errors[] = {
        {OK, {"CUDA_SUCCESS", "no error"}},
        {INVALID_VALUE, {"CUDA_ERROR_INVALID_VALUE", "invalid argument"}},
        {OUT_OF_MEMORY, {"CUDA_ERROR_OUT_OF_MEMORY", "out of memory"}},
        {NOT_INITIALIZED, {"CUDA_ERROR_NOT_INITIALIZED", "initialization error"}},
        {NO_DEVICE, {"CUDA_ERROR_NO_DEVICE", "no CUDA-capable device is detected"}},
        {INVALID_DEVICE, {"CUDA_ERROR_INVALID_DEVICE", "invalid device ordinal"}},
        {201, {"CUDA_ERROR_INVALID_CONTEXT", "invalid device context"}},
    };
    if (!result) return INVALID_VALUE;
    /* Any other code comes from a real CUDA library that asked for more than this driver has. */
    *result = column ? UNSUPPORTED_TEXT : "CUDA_ERROR_NOT_SUPPORTED";
    for (size_t i = 0; i < sizeof errors / sizeof *errors; i++)
        if (errors[i].code == code) *result = errors[i].words[column];
    return OK;
}

int cuGetErrorName(int code, const char **name) { return describe(code, name, 0); }
int cuGetErrorString(int code, const char **text) { return describe(code, text, 1); }

int simulated_unsupported(void) { REQUIRE(state()); return UNSUPPORTED; }

int cuGetProcAddress(const char *name, void **function, int version, unsigned long long flags) {
    return cuGetProcAddress_v2(name, function, version, flags, NULL);
}

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *status) {
    static void *self;
    (void)flags;
    if (!name || !function) return INVALID_VALUE;
    if (!self) self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (!strcmp(name, "cuGetProcAddress") && version >= 12000) name = "cuGetProcAddress_v2";
    /* From CUDA 13 on this name stands for a function with other arguments. */
    *function = !strcmp(name, "cuCtxGetDevice") && version >= 13000 ? NULL : dlsym(self, name);
    if (!*function) *function = (void *)simulated_unsupported;
    if (status) *status = 0;
    return OK;
}
