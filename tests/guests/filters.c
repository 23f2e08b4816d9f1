// A guest's own seccomp filters.
#include "check.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

static long filter(int call, unsigned result, int flags) {
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, result),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    return syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &(struct sock_fprog){4, code});
}

static int status_of(void (*body)(void)) {
    int status;
    if (!fork()) body(), _exit(0);
    CHECK(wait(&status) > 0);
    return status & ~0x80;
}

static void gravest_and_newest_wins(void) {
    filter(SYS_getppid, SECCOMP_RET_ERRNO | EDOM, 0);
    filter(SYS_getppid, SECCOMP_RET_ERRNO | ERANGE, 0);
    filter(SYS_getppid, SECCOMP_RET_LOG, 0);
    FAILS(syscall(SYS_getppid), ERANGE);
    filter(SYS_getsid, SECCOMP_RET_TRACE, 0);
    FAILS(getsid(0), ENOSYS);
    CHECK(prctl(PR_GET_SECCOMP) == 2);
    CHECK(system("grep -q '^Seccomp:.2' /proc/self/status") == 0);
}

static void emulate(int, siginfo_t *info, void *context) {
    CHECK(info->si_code == 1 && info->si_syscall == SYS_getppid && info->si_errno == 5);
    ((ucontext_t *)context)->uc_mcontext.gregs[REG_RAX] = 1234;
}

static void traps(void) {
    sigaction(SIGSYS, &(struct sigaction){.sa_sigaction = emulate, .sa_flags = SA_SIGINFO}, 0);
    filter(SYS_getppid, SECCOMP_RET_TRAP | 5, 0);
    for (int i = 0; i < 200; i++) CHECK(getppid() == 1234);
}

static pthread_barrier_t barrier;

static void *fellow(void *diverges) {
    if (diverges) filter(SYS_getsid, SECCOMP_RET_ALLOW, 0);
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    getppid();
    _exit(1);
}

static void reaches_all_threads(void) {
    pthread_t thread;
    pthread_barrier_init(&barrier, 0, 2);
    pthread_create(&thread, 0, fellow, 0);
    pthread_barrier_wait(&barrier);
    CHECK(filter(SYS_getppid, SECCOMP_RET_KILL_THREAD, SECCOMP_FILTER_FLAG_TSYNC) == 0);
    pthread_barrier_wait(&barrier);
    pthread_join(thread, 0);
    pthread_create(&thread, 0, fellow, &thread);
    pthread_barrier_wait(&barrier);
    CHECK(filter(SYS_getppid, SECCOMP_RET_ALLOW, SECCOMP_FILTER_FLAG_TSYNC) > getpid());
}

static void kills(void) {
    filter(SYS_getppid, SECCOMP_RET_KILL_PROCESS, 0);
    getppid();
}

static void strict(void) {
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT) == 0);
    CHECK(write(1, "ok\n", 3) == 3);
    getppid();
}

int main(void) {
    CHECK(status_of(gravest_and_newest_wins) == 0);
    CHECK(status_of(traps) == 0);
    CHECK(status_of(reaches_all_threads) == 0);
    CHECK(status_of(kills) == SIGSYS);
    if (prctl(PR_GET_SECCOMP) == 0) CHECK(status_of(strict) == SIGKILL);
}
