/* Loads the stand-in driver without telling the guard, which must then treat it as a real one. */
#include <dlfcn.h>
#include <stdlib.h>

__attribute__((constructor)) static void load(void) {
    setenv("_CUDA_INIT_GUARD_CARDS", GPUS, 1);
    dlopen("libcuda.so.1", RTLD_NOW | RTLD_GLOBAL);
    dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_GLOBAL);
    unsetenv("_CUDA_INIT_GUARD_CARDS");
}
