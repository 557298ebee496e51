/* What the files of the stand-in libcuda.so.1 share. It holds the runtime API as well as the
   driver's: loaded first, it shadows libcudart. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define NAME_SIZE 256

/* Both APIs use these codes. */
enum {
    OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100,
    INVALID_DEVICE = 101, INVALID_CONTEXT = 201, INVALID_HANDLE = 400, NOT_FOUND = 500,
    UNSUPPORTED = 801,
};

/* What a call needs. RESULTS is a context in which no work has been skipped. */
enum need { STARTED, CONTEXT, RESULTS };

/* One row for each entry point. No entry point calls another, so each event has the name of the
   call that the program made. A row need not list trailing parameters that it ignores. */
#define DRIVER(name, need, parameters, work) \
    int name parameters { return enter_driver(#name, need) ?: (work); }
#define RUNTIME(name, need, parameters, work) \
    int name parameters { return keep_error(enter_runtime(#name, need) ?: (work)); }
#define ALSO_NAMED(name, function) __typeof__(function) name __attribute__((alias(#function)));
#define GIVE(result, value) ((result) ? (*(result) = (value), OK) : INVALID_VALUE)

#pragma GCC visibility push(hidden)

/* driver.c */
extern _Atomic int forked, runtime_failure;
int enter_driver(const char *call, enum need need);
int enter_runtime(const char *call, enum need need);
int check_gpu(int gpu);
int current_gpu(void);
int physical_gpu(int gpu);
int visible_gpus(void);

/* errors.c */
int keep_error(int code);
int refuse(const char *what);
int skip_work(const char *what);
int check_results(void);

/* memory.c */
int any_gpu_memory(void);

/* witness.c */
extern int watching_uses;
int on_python_thread(void);
void witness(const char *kind, const char *call, int gpu);
void witness_refusal(const char *call);
void witness_limit(const char *call);

/* rescue.c */
void *begin_rescue(void);
void end_rescue(void *rescue);

#pragma GCC visibility pop
