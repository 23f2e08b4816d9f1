#include "syscalls.h"

#define BIT(signal) (1UL << ((signal) - 1))
#define SET(signal) (&(uint64_t){BIT(signal)})

static siginfo_t info;
static siginfo_t *queued(int code) { return info = (siginfo_t){SIGUSR1, .si_code = code}, info.si_value.sival_int = 7, &info; }
// Takes a pending `SIGUSR1`, and gives its code.
static int taken(void) { return EQUAL(syscall(SYS_rt_sigtimedwait, SET(SIGUSR1), &info, NOW, (long)SIGSET_SIZE), SIGUSR1), info.si_code; }

SYSCALL(rt_sigaction) {
  struct { void *handler; long flags; void *restorer; uint64_t mask; } ignore = {SIG_IGN, SA_RESTART, 0, BIT(SIGHUP) | BIT(SIGKILL)}, old;
  CALL(SIGUSR1, &ignore, NULL, 8L), raise(SIGUSR1), CALL(SIGUSR1, NULL, &old, 8L), CHECK(old.handler == SIG_IGN && old.flags == SA_RESTART && old.mask == BIT(SIGHUP));
  ERROR(EINVAL, SIGKILL, &ignore, NULL, 8L), ERROR(EINVAL, 0, NULL, &old, 8L), ERROR(EINVAL, 65, NULL, &old, 8L), ERROR(EINVAL, SIGUSR1, NULL, &old, 4L);
  ERROR(EFAULT, SIGUSR1, BAD, NULL, 8L);
}
SYSCALL(rt_sigprocmask) {
  uint64_t old;
  count_signal(SIGUSR1, 0), CALL(SIG_SETMASK, SET(SIGUSR1), NULL, 8L), CALL(SIG_BLOCK, SET(SIGKILL), NULL, 8L), raise(SIGUSR1), EQUAL(signals, 0);
  CALL(SIG_UNBLOCK, SET(SIGUSR1), &old, 8L), CHECK(signals == 1 && old == BIT(SIGUSR1));
  ERROR(EINVAL, 9, &old, NULL, 8L), ERROR(EINVAL, SIG_BLOCK, &old, NULL, 4L), ERROR(EFAULT, SIG_BLOCK, BAD, NULL, 8L);
}
SYSCALL(rt_sigpending) {
  uint64_t pending;
  block(SIGUSR1), raise(SIGUSR1), CALL(&pending, 8L), EQUAL(pending, BIT(SIGUSR1)), ERROR(EFAULT, BAD, 8L), ERROR(EINVAL, &pending, 9L);
}
SYSCALL(rt_sigsuspend) {
  count_signal(SIGUSR1, SA_RESTART), block(SIGUSR1), raise(SIGUSR1), ERROR(EINTR, SET(SIGHUP), 8L), raise(SIGUSR1), EQUAL(signals, 1);
  ERROR(EFAULT, BAD, 8L), ERROR(EINVAL, SET(SIGHUP), 4L);
}
SYSCALL(rt_sigtimedwait) {
  block(SIGUSR1), kill(getpid(), SIGUSR1), GIVES(SIGUSR1, SET(SIGUSR1), &info, NULL, 8L), EQUAL(info.si_pid, getpid());
  ERROR(EAGAIN, SET(SIGUSR1), NULL, SOON, 8L), ERROR(EINVAL, SET(SIGUSR1), NULL, BAD_TIME, 8L), ERROR(EFAULT, BAD, NULL, NOW, 8L);
  interrupt_waits(), ERROR(EINTR, SET(SIGUSR1), NULL, NULL, 8L);
}
static void change_mask(int signal, siginfo_t *info, void *context) { sigaddset(&((ucontext_t *)context)->uc_sigmask, SIGHUP); }
SYSCALL(rt_sigreturn) {
  sigset_t mask;
  OK(sigaction(SIGUSR1, &(struct sigaction){.sa_sigaction = change_mask, .sa_flags = SA_SIGINFO}, 0)), raise(SIGUSR1), OK(sigprocmask(0, 0, &mask));
  CHECK(sigismember(&mask, SIGHUP) && !sigismember(&mask, SIGUSR1));
}
static void on_own_stack(int signal) {
  stack_t stack;
  OK(sigaltstack(0, &stack)), CHECK(stack.ss_flags == SS_ONSTACK && (size_t)((char *)&stack - (char *)stack.ss_sp) < stack.ss_size);
  FAILS(sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, 0), EPERM), signals++;
}
SYSCALL(sigaltstack) {
  stack_t stack = {new_pages(16), 0, 16 * PAGE};
  CALL(&stack, NULL), OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_own_stack, .sa_flags = SA_ONSTACK}, 0)), raise(SIGUSR1), EQUAL(signals, 1);
  ERROR(ENOMEM, &(stack_t){buffer, 0, 1}, NULL), ERROR(EINVAL, &(stack_t){buffer, 8, sizeof buffer}, NULL), ERROR(EFAULT, BAD, NULL);
}
SYSCALL(pause) { interrupt_waits(), ERROR(EINTR), CHECK(signals > 0); }
SYSCALL(kill) {
  block(SIGUSR1);
  pid_t child = idle_child();
  CALL(child, 0), CALL(child, SIGTERM), EQUAL(reap(child), SIGTERM), CALL(0, SIGUSR1), EQUAL(taken(), SI_USER), CALL(-getpid(), SIGUSR1), taken();
  ERROR(ESRCH, NO_PID, 0), ERROR(ESRCH, -NO_PID, 0), ERROR(EINVAL, getpid(), 65);
}
SYSCALL(tkill) { block(SIGUSR1), CALL(gettid(), SIGUSR1), EQUAL(taken(), SI_TKILL), ERROR(ESRCH, NO_PID, 0), ERROR(EINVAL, 0, 0), ERROR(EINVAL, gettid(), 65); }
SYSCALL(tgkill) {
  block(SIGUSR1), CALL(getpid(), gettid(), SIGUSR1), EQUAL(taken(), SI_TKILL), ERROR(ESRCH, getppid(), gettid(), 0), ERROR(EINVAL, 0, gettid(), 0);
  OK(setrlimit(RLIMIT_SIGPENDING, &(struct rlimit){0, 0})), block(SIGRTMIN), ERROR(EAGAIN, getpid(), gettid(), SIGRTMIN);
}
SYSCALL(rt_sigqueueinfo) {
  block(SIGUSR1), CALL(getpid(), SIGUSR1, queued(SI_QUEUE)), CHECK(taken() == SI_QUEUE && info.si_value.sival_int == 7);
  ERROR(EPERM, idle_child(), SIGUSR1, queued(SI_USER)), ERROR(ESRCH, NO_PID, SIGUSR1, queued(SI_QUEUE)), ERROR(EFAULT, getpid(), SIGUSR1, BAD);
}
SYSCALL(rt_tgsigqueueinfo) {
  block(SIGUSR1), CALL(getpid(), gettid(), SIGUSR1, queued(SI_QUEUE)), CHECK(taken() == SI_QUEUE && info.si_value.sival_int == 7);
  ERROR(ESRCH, getppid(), gettid(), SIGUSR1, queued(SI_QUEUE)), ERROR(EINVAL, 0, gettid(), SIGUSR1, queued(SI_QUEUE));
}
SYSCALL(pidfd_send_signal) {
  int child = idle_child(), fd = OK(syscall(SYS_pidfd_open, child, 0));
  ERROR(EINVAL, fd, SIGTERM, queued(SI_QUEUE), 0), ERROR(EPERM, fd, SIGUSR1, queued(SI_USER), 0), ERROR(EINVAL, fd, 0, NULL, BAD_FLAG), ERROR(EBADF, plain(O_RDONLY), 0, NULL, 0);
  CALL(fd, SIGTERM, NULL, 0), EQUAL(reap(child), SIGTERM), ERROR(ESRCH, fd, 0, NULL, 0);
}
static void descriptor_case(long number) {
  int fd = CALL(-1, SET(SIGHUP), 8L, 0);
  block(SIGUSR1), raise(SIGUSR1), CHECK(!events_of(fd, 1)), GIVES(fd, fd, SET(SIGUSR1), 8L, 0), CHECK(read(fd, buffer, PAGE) == 128 && *buffer == SIGUSR1);
  ERROR(EBADF, CLOSED, SET(SIGHUP), 8L, 0), ERROR(EINVAL, plain(O_RDONLY), SET(SIGHUP), 8L, 0), ERROR(EINVAL, -1, SET(SIGHUP), 4L, 0);
}
SYSCALL(signalfd) { descriptor_case(number); }
SYSCALL(signalfd4) { descriptor_case(number), CHECK(closes_on_exec(CALL(-1, SET(SIGHUP), 8L, O_CLOEXEC))), ERROR(EINVAL, -1, SET(SIGHUP), 8L, 1); }
