#include "check.h"
#include <linux/futex.h>
#include <sys/timerfd.h>

enum { MILLISECOND = 1000000 };

TEST(the_vdso_and_the_syscall_tell_one_time) {
  struct timespec called;
  long before = nanos(CLOCK_MONOTONIC);
  OK(syscall(SYS_clock_gettime, CLOCK_MONOTONIC, &called));
  long between = called.tv_sec * 1000000000 + called.tv_nsec;
  CHECK(before <= between && between <= nanos(CLOCK_MONOTONIC));
  FAILS(clock_gettime(99, &called), EINVAL);
}

TEST(a_childs_cpu_time_reaches_its_parent) {
  struct rusage usage;
  reap(CHILD(while (nanos(CLOCK_THREAD_CPUTIME_ID) < 50 * MILLISECOND) {}));
  OK(getrusage(RUSAGE_CHILDREN, &usage));
  timeradd(&usage.ru_utime, &usage.ru_stime, &usage.ru_utime);
  CHECK(usage.ru_utime.tv_sec || usage.ru_utime.tv_usec >= 49000);
}

TEST(a_timer_counts_what_its_signal_missed) {
  timer_t timer;
  siginfo_t info;
  sigset_t all;
  sigfillset(&all), block(SIGUSR1);
  OK(timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_signo = SIGUSR1, .sigev_value = {7}}, &timer));
  // Its first expiry was due long ago.
  OK(timer_settime(timer, TIMER_ABSTIME, &(struct itimerspec){{1, 0}, {0, 1}}, 0));
  EQUAL(sigwaitinfo(&all, &info), SIGUSR1);
  CHECK(info.si_code == SI_TIMER && info.si_int == 7 && info.si_overrun > 0 && timer_getoverrun(timer) == info.si_overrun);
}

TEST(a_timerfd_counts_expiries) {
  uint64_t count;
  int fd = OK(timerfd_create(CLOCK_REALTIME, TFD_NONBLOCK));
  FAILS(read(fd, &count, 8), EAGAIN);
  OK(timerfd_settime(fd, 0, &(struct itimerspec){{0, MILLISECOND}, {0, MILLISECOND}}, 0)), usleep(10000);
  CHECK(events_of(fd, -1) == POLLIN && read(fd, &count, 8) == 8 && count >= 1);
  FAILS(read(fd, &count, 4), EINVAL);
}

TEST(a_restarted_wait_leaves_no_deadline_behind) {
  int word = 0;
  pid_t self = getpid();
  struct timespec end = {nanos(CLOCK_MONOTONIC) / 1000000000 + 2};
  usleep(1);
  CHILD(await_state(self, 'S'), kill(self, SIGSTOP), await_state(self, 'T'), kill(self, SIGCONT));
  FAILS(syscall(SYS_futex, &word, FUTEX_WAIT_BITSET_PRIVATE, 0, &end, 0, -1), ETIMEDOUT);
  long start = nanos(CLOCK_MONOTONIC);
  usleep(50000);
  CHECK(nanos(CLOCK_MONOTONIC) - start >= 50 * MILLISECOND);
}
