/* Breaks the one deadlock that a listener can cause.

   A library calls CUDA while it holds a lock: torch's allocator does, and so does any set-up that
   runs once. The listener needs the GIL. Another thread may hold the GIL and wait for that lock.
   So while a listener runs, a watchdog looks for sleeping threads, and a signal makes the one
   that holds the GIL lend it out, as if its library had released the GIL before it waited. */
#include "simulator.h"
#include "python.h"
#include <dirent.h>
#include <errno.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define SIGNAL (SIGRTMAX - 3)
#define PATIENCE_NS 250000000L

struct rescue { pthread_t watchdog; sem_t done; pid_t process; };

/* The thread may have woken since it was seen asleep, and be anywhere in the interpreter. */
static int interrupted_in_wait(const ucontext_t *context) {
#if defined(__x86_64__)
    const greg_t *registers = context->uc_mcontext.gregs;
    return registers[REG_RAX] == SYS_futex && !memcmp((void *)registers[REG_RIP], "\x0f\x05", 2);
#elif defined(__aarch64__)
    return context->uc_mcontext.regs[8] == SYS_futex && *(unsigned *)context->uc_mcontext.pc == 0xd4000001;
#else
    return 0;
#endif
}

static void lend_gil(int signal, siginfo_t *details, void *context) {
    (void)signal, (void)details;
    void *state = python.PyGILState_GetThisThreadState();
    if (!state || state != python.PyThreadState_GetUnchecked() || !interrupted_in_wait(context)) return;
    int error = errno;
    python.PyEval_SaveThread();
    nanosleep(&(struct timespec){0, PATIENCE_NS / 2}, NULL);
    python.PyEval_RestoreThread(state);
    errno = error;
}

/* Such a wait resumes after a signal, so the thread notices nothing. */
static int waits_without_timeout(int thread) {
    char path[64];
    long call = -1;
    unsigned long timeout = 1;
    snprintf(path, sizeof path, "/proc/self/task/%d/syscall", thread);
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    int fields = fscanf(file, "%ld %*x %*x %*x %lx", &call, &timeout);
    fclose(file);
    return fields == 2 && call == SYS_futex && !timeout;
}

static void signal_sleepers(void) {
    struct sigaction ours = {.sa_sigaction = lend_gil, .sa_flags = SA_SIGINFO | SA_RESTART}, present;
    sigaction(SIGNAL, NULL, &present);
    if (present.sa_handler != SIG_DFL && present.sa_sigaction != lend_gil) return;
    sigaction(SIGNAL, &ours, NULL);
    DIR *threads = opendir("/proc/self/task");
    for (struct dirent *entry; threads && (entry = readdir(threads));)
        if (waits_without_timeout(atoi(entry->d_name))) syscall(SYS_tgkill, getpid(), atoi(entry->d_name), SIGNAL);
    if (threads) closedir(threads);
}

static void *watch(void *done) {
    for (;;) {
        struct timespec deadline;
        clock_gettime(CLOCK_REALTIME, &deadline);
        deadline.tv_nsec += PATIENCE_NS;
        deadline.tv_sec += deadline.tv_nsec / 1000000000L, deadline.tv_nsec %= 1000000000L;
        if (!sem_timedwait(done, &deadline)) return NULL;
        signal_sleepers();
    }
}

static int only_thread(void) {
    struct stat threads; /* A folder has two links, and one for each folder in it. */
    return !stat("/proc/self/task", &threads) && threads.st_nlink == 3;
}

void *begin_rescue(void) {
    struct rescue *rescue = only_thread() ? NULL : malloc(sizeof *rescue);
    if (!rescue) return NULL;
    sigset_t all, before; /* The watchdog must take none of the program's signals. */
    sigfillset(&all);
    sem_init(&rescue->done, 0, 0);
    rescue->process = getpid();
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failed = pthread_create(&rescue->watchdog, NULL, watch, &rescue->done);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (failed) free(rescue);
    return failed ? NULL : rescue;
}

void end_rescue(void *begun) {
    struct rescue *rescue = begun;
    if (!rescue) return;
    sem_post(&rescue->done);
    if (rescue->process == getpid()) pthread_join(rescue->watchdog, NULL);
    free(rescue);
}
