/* A libcuda.so.1 whose start goes wrong in the way that FAULT names. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int cuDriverGetVersion(int *version) { *version = strcmp(getenv("FAULT"), "old") ? 99000 : 10020; return 0; }

int cuInit(unsigned flags) {
    if (!strcmp(getenv("FAULT"), "hangs")) pause();
    if (!strcmp(getenv("FAULT"), "dies")) raise(SIGKILL);
    return 999;
}
