/* Preloaded, it writes the name of every variable that native code asks for to standard error. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

char *getenv(const char *name) {
    static char *(*real)(const char *);
    if (!real) real = dlsym(RTLD_NEXT, "getenv");
    dprintf(2, "\nreads %s\n", name);
    return real(name);
}
