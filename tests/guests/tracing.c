// The corners of ptrace that strace and gdb seldom reach.
#include "check.h"
#include <asm/prctl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>

#define STOP(signal, event) ((event) << 16 | (signal) << 8 | 0x7f)

static pid_t child;
static volatile long word = 1;
static const long constant = 2;

static int next(pid_t pid) {
    int status;
    CHECK(waitpid(pid, &status, __WALL) == pid);
    return status;
}

static int resume(int request, long signal) {
    CHECK(ptrace(request, child, 0, signal) == 0);
    return next(child);
}

static int start(long options) {
    if (!(child = fork())) return ptrace(PTRACE_TRACEME, 0, 0, 0), raise(SIGUSR1), 1;
    CHECK(next(child) == STOP(SIGUSR1, 0));
    CHECK(ptrace(PTRACE_SETOPTIONS, child, 0, options) == 0);
    return 0;
}

static void changes_calls_and_memory(void) {
    if (start(PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACEEXIT)) _exit(getppid() + word + *(volatile long *)&constant);
    CHECK(ptrace(PTRACE_POKEDATA, child, &constant, 20) == 0);
    CHECK(process_vm_writev(child, &(struct iovec){&(long){10}, 8}, 1, &(struct iovec){(void *)&word, 8}, 1, 0) == 8);
    CHECK(ptrace(PTRACE_PEEKDATA, child, &word, 0) == 10);
    FAILS(ptrace(PTRACE_POKEDATA, child, 8, 0), EIO);
    struct user_regs_struct registers;
    do {
        CHECK(resume(PTRACE_SYSCALL, 0) == STOP(SIGTRAP | 0x80, 0));
        CHECK(ptrace(PTRACE_GETREGS, child, 0, &registers) == 0);
    } while (registers.orig_rax != SYS_getppid);
    CHECK(registers.rax == -ENOSYS);
    registers.orig_rax = -1, registers.rax = 3;
    CHECK(ptrace(PTRACE_SETREGS, child, 0, &registers) == 0);
    CHECK(resume(PTRACE_CONT, 0) == STOP(SIGTRAP, PTRACE_EVENT_EXIT));
    CHECK(resume(PTRACE_CONT, 0) == 33 << 8);
}

static void steps_over_everything(void) {
    if (start(0)) getppid(), _exit(0);
    int steps = 0, status;
    while ((status = resume(PTRACE_SINGLESTEP, 0)) == STOP(SIGTRAP, 0)) steps++;
    CHECK(status == 0 && steps > 10);
}

static void follows_job_control(void) {
    if (!(child = fork())) for (;;) pause();
    FAILS(ptrace(PTRACE_CONT, child, 0, 0), ESRCH);
    CHECK(ptrace(PTRACE_SEIZE, child, 0, 0) == 0);
    FAILS(ptrace(PTRACE_SEIZE, child, 0, 0), EPERM);
    CHECK(resume(PTRACE_INTERRUPT, 0) == STOP(SIGTRAP, PTRACE_EVENT_STOP));
    kill(child, SIGSTOP);
    CHECK(resume(PTRACE_CONT, 0) == STOP(SIGSTOP, 0));
    CHECK(resume(PTRACE_CONT, SIGSTOP) == STOP(SIGSTOP, PTRACE_EVENT_STOP));
    CHECK(ptrace(PTRACE_LISTEN, child, 0, 0) == 0);
    kill(child, SIGCONT);
    CHECK(next(child) == STOP(SIGTRAP, PTRACE_EVENT_STOP));
    CHECK(resume(PTRACE_CONT, 0) == STOP(SIGCONT, 0));
    CHECK(resume(PTRACE_DETACH, SIGTERM) == SIGTERM);
}

static void *execute(void *) {
    return execl("/bin/true", "true", NULL), NULL;
}

static void follows_a_thread_that_executes(void) {
    if (start(PTRACE_O_TRACECLONE | PTRACE_O_TRACEEXEC)) {
        pthread_create(&(pthread_t){0}, 0, execute, 0);
        for (;;) pause();
    }
    long thread, former;
    CHECK(resume(PTRACE_CONT, 0) == STOP(SIGTRAP, PTRACE_EVENT_CLONE));
    CHECK(ptrace(PTRACE_GETEVENTMSG, child, 0, &thread) == 0 && next(thread) == STOP(SIGSTOP, 0));
    CHECK(ptrace(PTRACE_CONT, child, 0, 0) == 0 && ptrace(PTRACE_CONT, thread, 0, 0) == 0);
    CHECK(next(child) == STOP(SIGTRAP, PTRACE_EVENT_EXEC));
    CHECK(ptrace(PTRACE_GETEVENTMSG, child, 0, &former) == 0 && former == thread);
    CHECK(resume(PTRACE_CONT, 0) == 0);
}

static void *idle(void *) {
    for (;;) pause();
}

static void sees_threads_end_before_an_exec(void) {
    if (start(PTRACE_O_TRACECLONE | PTRACE_O_TRACEEXEC)) pthread_create(&(pthread_t){0}, 0, idle, 0), execute(0);
    long thread;
    int status;
    CHECK(resume(PTRACE_CONT, 0) == STOP(SIGTRAP, PTRACE_EVENT_CLONE));
    CHECK(ptrace(PTRACE_GETEVENTMSG, child, 0, &thread) == 0 && next(thread) == STOP(SIGSTOP, 0));
    CHECK(ptrace(PTRACE_CONT, child, 0, 0) == 0);
    CHECK(waitid(P_PID, thread, &(siginfo_t){0}, WEXITED | WNOWAIT | __WALL) == 0);
    usleep(100000);
    CHECK(waitpid(child, &status, WNOHANG) == 0 && next(thread) == 0);
    CHECK(next(child) == STOP(SIGTRAP, PTRACE_EVENT_EXEC));
    CHECK(resume(PTRACE_CONT, 0) == 0);
}

static void changes_the_path_of_a_call_that_has_begun(void) {
    static char path[8] = "/absent";
    if (start(PTRACE_O_TRACESYSGOOD)) _exit(access(path, F_OK));
    struct user_regs_struct registers;
    do CHECK(resume(PTRACE_SYSCALL, 0) == STOP(SIGTRAP | 0x80, 0) && ptrace(PTRACE_GETREGS, child, 0, &registers) == 0);
    while (registers.orig_rax != SYS_access);
    unsigned long base;
    CHECK(syscall(SYS_ptrace, PTRACE_ARCH_PRCTL, child, &base, ARCH_GET_FS) == 0 && base == registers.fs_base);
    CHECK(ptrace(PTRACE_POKEDATA, child, path, (long)'/') == 0 && resume(PTRACE_CONT, 0) == 0);
}

static void dies_with_its_tracer(void) {
    if (!(child = fork())) for (;;) pause();
    pid_t tracer = fork();
    if (!tracer) _exit(ptrace(PTRACE_SEIZE, child, 0, PTRACE_O_EXITKILL));
    CHECK(next(tracer) == 0 && next(child) == SIGKILL);
}

int main(void) {
    changes_calls_and_memory();
    steps_over_everything();
    follows_job_control();
    follows_a_thread_that_executes();
    sees_threads_end_before_an_exec();
    changes_the_path_of_a_call_that_has_begun();
    dies_with_its_tracer();
    FAILS(wait(0), ECHILD);
    puts("ok");
}
