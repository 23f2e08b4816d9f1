#include "check.h"
#include <fenv.h>
#include <sys/signalfd.h>
#include <ucontext.h>

static siginfo_t last;
static char *volatile handler_stack;

static void remember(int signal, siginfo_t *info, void *context) {
  last = *info, handler_stack = __builtin_frame_address(0), signals++;
  // A handler starts with clean floating-point state, and its changes are undone.
  CHECK(fegetround() == FE_TONEAREST && !fesetround(FE_DOWNWARD));
  if (signal == SIGSEGV) mprotect((void *)((long)info->si_addr & -PAGE), PAGE, READ_WRITE);
}

static void handle(int signal, int flags) {
  OK(sigaction(signal, &(struct sigaction){.sa_sigaction = remember, .sa_flags = SA_SIGINFO | flags}, 0));
}

TEST(a_fault_is_described_on_the_alternate_stack_and_retried) {
  static char stack[1 << 16];
  volatile char *page = OK(mmap(0, PAGE, PROT_READ, ANONYMOUS, -1, 0));
  OK(sigaltstack(&(stack_t){stack, 0, sizeof stack}, 0)), handle(SIGSEGV, SA_ONSTACK), fesetround(FE_UPWARD);
  page[5] = 1;
  __asm__ volatile("" ::: "memory");
  CHECK(last.si_code == SEGV_ACCERR && last.si_addr == page + 5 && page[5] == 1 && fegetround() == FE_UPWARD);
  CHECK(handler_stack > stack && handler_stack < stack + sizeof stack);
}

TEST(a_blocked_fault_kills) { EQUAL(WTERMSIG(reap(CHILD(handle(SIGILL, 0), block(SIGILL), __builtin_trap()))), SIGILL); }

TEST(only_sa_restart_restarts_a_read_and_nothing_restarts_a_sleep) {
  int ends[2];
  struct timespec left;
  OK(pipe(ends)), count_signal(SIGALRM, 0), ualarm(20000, 20000);
  FAILS(read(ends[0], &left, 1), EINTR);
  count_signal(SIGALRM, SA_RESTART);
  FAILS(nanosleep(&(struct timespec){100}, &left), EINTR);
  CHECK(left.tv_sec > 0 && left.tv_sec <= 100);
  CHILD(usleep(100000), write(ends[1], "late", 4));
  expect_read(ends[0], "late");
}

TEST(a_signal_reaches_code_that_makes_no_syscall) {
  count_signal(SIGVTALRM, 0);
  OK(setitimer(ITIMER_VIRTUAL, &(struct itimerval){{0, 5000}, {0, 5000}}, 0));
  while (signals < 3) {}
}

TEST(real_time_signals_queue_in_order_and_others_merge) {
  sigset_t all;
  sigfillset(&all), block(SIGUSR1), block(SIGRTMIN);
  for (int i = 0; i < 3; i++) OK(sigqueue(getpid(), SIGRTMIN, (union sigval){i}));
  // Claiming to be a timer does not change that.
  for (int i = 0; i < 3; i++) OK(syscall(SYS_rt_sigqueueinfo, getpid(), SIGUSR1, &(siginfo_t){.si_code = SI_TIMER, .si_timerid = i}));
  EQUAL(sigwaitinfo(&all, &last), SIGUSR1);
  for (int i = 0; i < 3; i++) CHECK(sigwaitinfo(&all, &last) == SIGRTMIN && last.si_int == i);
  FAILS(sigtimedwait(&all, 0, &(struct timespec){0}), EAGAIN);
}

TEST(a_temporary_mask_lasts_until_its_handler_has_run) {
  sigset_t none, after;
  sigemptyset(&none), count_signal(SIGUSR1, 0), block(SIGUSR1), raise(SIGUSR1);
  FAILS(sigsuspend(&none), EINTR);
  raise(SIGUSR1);
  FAILS(ppoll(0, 0, 0, &none), EINTR);
  OK(sigprocmask(SIG_BLOCK, 0, &after));
  CHECK(signals == 2 && sigismember(&after, SIGUSR1));
}

TEST(a_signalfd_names_the_sender) {
  struct signalfd_siginfo info;
  sigset_t all;
  sigfillset(&all), block(SIGUSR1);
  int fd = OK(signalfd(-1, &all, 0));
  pid_t child = CHILD(kill(getppid(), SIGUSR1));
  EQUAL(read(fd, &info, sizeof info), sizeof info);
  CHECK(info.ssi_signo == SIGUSR1 && info.ssi_code == SI_USER && info.ssi_pid == child);
}

TEST(a_parent_sees_stops_and_continuations) {
  int status;
  pid_t child = CHILD(pause());
  OK(kill(child, SIGSTOP)), OK(waitpid(child, &status, WUNTRACED));
  EQUAL(WSTOPSIG(status), SIGSTOP);
  OK(kill(child, SIGCONT)), OK(waitpid(child, &status, WCONTINUED));
  CHECK(WIFCONTINUED(status));
  OK(kill(child, SIGSTOP)), await_state(child, 'T'), OK(kill(child, SIGKILL));
  EQUAL(reap(child), SIGKILL);
}

TEST(fork_finishes_under_a_fast_timer) {
  OK(mmap(0, 200 << 20, READ_WRITE, ANONYMOUS | MAP_POPULATE, -1, 0));
  count_signal(SIGALRM, SA_RESTART), ualarm(2000, 2000);
  EQUAL(reap(CHILD()), 0);
}
