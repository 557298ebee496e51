/* Refuses, by name, every kernel and every call that the other files do not answer. */
#include "simulator.h"

/* A refused call with one of these in its name leaves memory unwritten, or is the step at which
   a library gives up a launch. */
static const char *const WORK[] = {"Launch", "Memcpy", "Memset", "WriteValue", "Occupancy", "Symbol"};

/* The stubs that build.py writes from the .names files come here. */
int simulated_unsupported(const char *call) {
    int runtime = !strncmp(call, "cuda", 4), work = 0;
    for (size_t i = 0; i < LENGTH(WORK); i++) work |= strstr(call, WORK[i]) != NULL;
    int code = (runtime ? enter_runtime(call, CONTEXT) : enter_driver(call, STARTED)) ?: work ? skip_work(call) : refuse(call);
    return runtime ? keep_error(code) : code;
}

static const char *file_of(const Dl_info *place) {
    const char *installed = strstr(place->dli_fname, "-packages/"), *slash = strrchr(place->dli_fname, '/');
    return installed ? strchr(installed, '/') + 1 : slash ? slash + 1 : place->dli_fname;
}

/* The runtime knows a kernel by the address of a host function with the same name. */
static int skip_kernel(const void *kernel) {
    char what[NAME_SIZE];
    Dl_info place;
    if (!dladdr(kernel, &place)) return skip_work("a kernel");
    if (place.dli_sname) snprintf(what, sizeof what, "the kernel %.150s in %.80s", place.dli_sname, file_of(&place));
    else snprintf(what, sizeof what, "a kernel in %.80s", file_of(&place));
    return skip_work(what);
}

#define LAUNCH(name) RUNTIME(name, CONTEXT, (void *kernel), skip_kernel(kernel)) ALSO_NAMED(name##_ptsz, name)
LAUNCH(cudaLaunchKernel) LAUNCH(__cudaLaunchKernel) LAUNCH(cudaLaunchCooperativeKernel)
RUNTIME(cudaLaunchKernelExC, CONTEXT, (void *configuration, void *kernel), skip_kernel(kernel))
RUNTIME(cudaFuncGetAttributes, CONTEXT, (void *attributes, void *kernel), skip_kernel(kernel))
RUNTIME(cudaFuncSetAttribute, CONTEXT, (void *kernel), skip_kernel(kernel))

/* nvcc turns kernel<<<...>>>() into these three, and then a launch. */
int __cudaPushCallConfiguration(void) { return OK; }
int __cudaPopCallConfiguration(void) { return OK; }
int __cudaGetKernel(void **handle, void *kernel) { return GIVE(handle, kernel); }

/* Triton, numba and NVRTC load a module and then ask it for a kernel, which gives us its name. */
static int refuse_kernel(const char *name) {
    char what[NAME_SIZE];
    snprintf(what, sizeof what, "the kernel %.200s", name);
    return name ? refuse(what) : INVALID_VALUE;
}

DRIVER(cuModuleLoadData, CONTEXT, (void **module, void *image), GIVE(module, image))
DRIVER(cuModuleLoadDataEx, CONTEXT, (void **module, void *image), GIVE(module, image))
DRIVER(cuLibraryLoadData, STARTED, (void **library, void *image), GIVE(library, image))
DRIVER(cuModuleGetFunction, CONTEXT, (void **function, void *module, const char *name), refuse_kernel(name))
DRIVER(cuLibraryGetKernel, STARTED, (void **kernel, void *library, const char *name), refuse_kernel(name))
DRIVER(cuModuleUnload, STARTED, (void), OK)
DRIVER(cuLibraryUnload, STARTED, (void), OK)

/* The way into the driver for NVIDIA's own libraries, and for a runtime that this one does not
   shadow. That runtime fails from here on without calling us, so its launches are never seen. */
int cuGetExportTable(const void **table) {
    char what[NAME_SIZE];
    Dl_info place;
    const char *file = dladdr(__builtin_return_address(0), &place) ? file_of(&place) : "a library";
    if (table) *table = NULL;
    if (forked) return NOT_INITIALIZED; /* The runtime's cuInit follows, and is refused. */
    if (strstr(file, "libcupti")) return UNSUPPORTED; /* The profiler goes on without the GPUs. */
    snprintf(what, sizeof what, "the CUDA runtime inside %.200s", file);
    return any_gpu_memory() ? skip_work(what) : refuse(what);
}

/* From these versions on, a name stands for a function with other parameters. */
static const struct { const char *name, *newer; int since; } CHANGED[] = {
    {"cuGetProcAddress", "cuGetProcAddress_v2", 12000},
    {"cuCtxGetDevice", "cuCtxGetDevice_v2", 13000},
    {"cuCtxSynchronize", "cuCtxSynchronize_v2", 13000},
};

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *status) {
    static void *self;
    if (!name || !function) return INVALID_VALUE;
    if (!self) self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    for (size_t i = 0; i < LENGTH(CHANGED); i++)
        if (!strcmp(name, CHANGED[i].name) && version >= CHANGED[i].since) name = CHANGED[i].newer;
    *function = strncmp(name, "cu", 2) ? NULL : dlsym(self, name);
    if (status) *status = !*function;
    return OK;
}

int cuGetProcAddress(const char *name, void **function, int version, unsigned long long flags) {
    return cuGetProcAddress_v2(name, function, version, flags, NULL) ?: *function ? OK : NOT_FOUND;
}

RUNTIME(cudaGetDriverEntryPointByVersion, STARTED, (const char *name, void **function, int version, unsigned long long flags, int *status),
        cuGetProcAddress_v2(name, function, version, flags, status))
RUNTIME(cudaGetDriverEntryPoint, STARTED, (const char *name, void **function, unsigned long long flags, int *status),
        cuGetProcAddress_v2(name, function, 12000, flags, status))
