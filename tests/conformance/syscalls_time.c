#include "syscalls.h"
#include <sys/timerfd.h>
#include <sys/times.h>
#include <sys/timex.h>

enum { HOUR = 3600, NO_CLOCK = 99 };
static struct itimerspec in_an_hour = {{1}, {HOUR}}, at_once = {{0}, {0, 1}}, left;

// A snapshot can put any time between two readings of the wall clock, so only their order is checked.
static void expect_between(long before, long time, long after) { CHECK(before - 1 <= time && time <= after); }
static long seconds(void) { return nanos(CLOCK_REALTIME) / 1000000000; }
static int is_about_an_hour(long seconds) { return seconds > HOUR - 60 && seconds <= HOUR; }
static int new_timer(void) {
  int timer;
  return block(SIGALRM), OK(syscall(SYS_timer_create, CLOCK_MONOTONIC, NULL, &timer)), timer;
}
static siginfo_t next_alarm(void) {
  siginfo_t info;
  return EQUAL(syscall(SYS_rt_sigtimedwait, &(uint64_t){1 << (SIGALRM - 1)}, &info, NULL, 8L), SIGALRM), info;
}

SYSCALL(time) {
  long before = seconds(), stored, now = CALL(&stored);
  expect_between(before, now, seconds()), EQUAL(stored, now), ERROR(EFAULT, BAD);
}
SYSCALL(gettimeofday) {
  struct timeval now;
  long before = seconds();
  CALL(&now, NULL), expect_between(before, now.tv_sec, seconds()), CALL(NULL, NULL), ERROR(EFAULT, BAD, NULL), ERROR(EFAULT, NULL, BAD);
}
SYSCALL(clock_gettime) {
  struct timespec now;
  for (int clock = CLOCK_REALTIME; clock <= CLOCK_BOOTTIME; clock++) {
    long before = nanos(clock);
    CALL(clock, &now), CHECK(before <= now.tv_sec * 1000000000 + now.tv_nsec && now.tv_sec * 1000000000 + now.tv_nsec <= nanos(clock));
  }
  ERROR(EINVAL, NO_CLOCK, &now), ERROR(EFAULT, CLOCK_MONOTONIC, BAD);
}
SYSCALL(clock_getres) {
  struct timespec step;
  CALL(CLOCK_MONOTONIC_COARSE, &step), CHECK(!step.tv_sec && step.tv_nsec > 0), CALL(CLOCK_REALTIME, NULL), ERROR(EINVAL, NO_CLOCK, &step), ERROR(EFAULT, CLOCK_REALTIME, BAD);
}
SYSCALL(nanosleep) {
  long before = nanos(CLOCK_MONOTONIC);
  CALL(SOON, NULL), CHECK(nanos(CLOCK_MONOTONIC) - before >= 1000000), ERROR(EINVAL, BAD_TIME, NULL), ERROR(EINVAL, &(struct timespec){-1}, NULL), ERROR(EFAULT, BAD, NULL);
  interrupt_waits(), ERROR(EINTR, &in_an_hour.it_value, &left.it_value), CHECK(is_about_an_hour(left.it_value.tv_sec));
}
SYSCALL(clock_nanosleep) {
  long due = nanos(CLOCK_MONOTONIC) + 1000000;
  CALL(CLOCK_MONOTONIC, TIMER_ABSTIME, &(struct timespec){due / 1000000000, due % 1000000000}, NULL), CHECK(nanos(CLOCK_MONOTONIC) >= due);
  ERROR(EINVAL, NO_CLOCK, 0, SOON, NULL), ERROR(EINVAL, CLOCK_REALTIME, 0, BAD_TIME, NULL), ERROR(EOPNOTSUPP, CLOCK_MONOTONIC_RAW, 0, SOON, NULL);
  interrupt_waits(), ERROR(EINTR, CLOCK_BOOTTIME, 0, &in_an_hour.it_value, &left.it_value), CHECK(is_about_an_hour(left.it_value.tv_sec));
}
SYSCALL(times) {
  struct tms used;
  long first = CALL(&used);
  CHECK(!used.tms_cutime && !used.tms_cstime), usleep(20000), CHECK(CALL(NULL) > first), ERROR(EFAULT, BAD);
}
SYSCALL(adjtimex) {
  struct timex state = {0};
  long before = seconds();
  CALL(&state), expect_between(before, state.time.tv_sec, seconds()), CHECK(state.tick > 0), ERROR(EFAULT, BAD), state.modes = ADJ_TICK, ERROR(EPERM, &state);
}
SYSCALL(clock_adjtime) {
  struct timex state = {0};
  CALL(CLOCK_REALTIME, &state), CHECK(state.tick > 0), ERROR(EINVAL, NO_CLOCK, &state), ERROR(EOPNOTSUPP, CLOCK_MONOTONIC, &state);
  state.modes = ADJ_TICK, ERROR(EPERM, CLOCK_REALTIME, &state);
}
SYSCALL(alarm) { GIVES(0, HOUR), CHECK(is_about_an_hour(CALL(0))), GIVES(0, 0); }
SYSCALL(setitimer) {
  struct itimerval old;
  block(SIGALRM), CALL(ITIMER_REAL, &(struct itimerval){{HOUR}, {0, 1}}, NULL), next_alarm(), CALL(ITIMER_REAL, &(struct itimerval){0}, &old), EQUAL(old.it_interval.tv_sec, HOUR);
  ERROR(EINVAL, 9, &old, NULL), ERROR(EINVAL, ITIMER_REAL, &(struct itimerval){{0, 1000000}}, NULL), ERROR(EFAULT, ITIMER_REAL, BAD, NULL);
}
SYSCALL(getitimer) {
  struct itimerval now;
  alarm(HOUR), CALL(ITIMER_REAL, &now), CHECK(is_about_an_hour(now.it_value.tv_sec)), CALL(ITIMER_PROF, &now), EQUAL(now.it_value.tv_sec, 0);
  ERROR(EINVAL, 9, &now), ERROR(EFAULT, ITIMER_REAL, BAD);
}
SYSCALL(timer_create) {
  int timer;
  block(SIGALRM), CALL(CLOCK_REALTIME, &(struct sigevent){{7}, SIGALRM, SIGEV_SIGNAL}, &timer), OK(syscall(SYS_timer_settime, timer, 0, &at_once, NULL));
  siginfo_t info = next_alarm();
  CHECK(info.si_code == SI_TIMER && info.si_value.sival_int == 7);
  ERROR(EINVAL, NO_CLOCK, NULL, &timer), ERROR(EINVAL, CLOCK_REALTIME, &(struct sigevent){{0}, 99, SIGEV_SIGNAL}, &timer), ERROR(EFAULT, CLOCK_REALTIME, NULL, BAD);
  ERROR(EINVAL, CLOCK_REALTIME, &(struct sigevent){{0}, SIGALRM, SIGEV_THREAD_ID, {._tid = getppid()}}, &timer), ERROR(EOPNOTSUPP, CLOCK_MONOTONIC_RAW, NULL, &timer);
}
static void setting_case(long number, int timer, int no_timer) {
  CALL(timer, 0, &in_an_hour, NULL), CALL(timer, TIMER_ABSTIME, &at_once, &left), CHECK(is_about_an_hour(left.it_value.tv_sec) && left.it_interval.tv_sec == 1);
  ERROR(EINVAL, no_timer, 0, &at_once, NULL), ERROR(EINVAL, timer, 0, &(struct itimerspec){{0}, {0, -1}}, NULL), ERROR(EFAULT, timer, 0, BAD, NULL);
}
static void getting_case(long number, long set, int timer, int no_timer) {
  OK(syscall(set, timer, 0, &in_an_hour, NULL)), CALL(timer, &left), CHECK(is_about_an_hour(left.it_value.tv_sec) && left.it_interval.tv_sec == 1);
  ERROR(EINVAL, no_timer, &left), ERROR(EFAULT, timer, BAD);
}
SYSCALL(timer_settime) { setting_case(number, new_timer(), 999), next_alarm(); }
SYSCALL(timer_gettime) { getting_case(number, SYS_timer_settime, new_timer(), 999); }
SYSCALL(timer_getoverrun) {
  int timer = new_timer();
  GIVES(0, timer), OK(syscall(SYS_timer_settime, timer, 0, &(struct itimerspec){{0, 1000000}, {0, 1}}, NULL)), usleep(20000), next_alarm();
  CHECK(CALL(timer) > 0), ERROR(EINVAL, 999);
}
SYSCALL(timer_delete) {
  int timer = new_timer();
  CALL(timer), FAILS(syscall(SYS_timer_gettime, timer, &left), EINVAL), ERROR(EINVAL, timer);
}
SYSCALL(timerfd_create) {
  int fd = CALL(CLOCK_BOOTTIME, TFD_CLOEXEC | TFD_NONBLOCK);
  CHECK(closes_on_exec(fd)), FAILS(read(fd, buffer, 8), EAGAIN), ERROR(EINVAL, CLOCK_MONOTONIC_RAW, 0), ERROR(EINVAL, CLOCK_REALTIME, 1), ERROR(EPERM, CLOCK_REALTIME_ALARM, 0);
}
SYSCALL(timerfd_settime) {
  int fd = OK(timerfd_create(CLOCK_MONOTONIC, 0));
  setting_case(number, fd, plain(O_RDONLY)), CHECK(read(fd, buffer, 8) == 8 && *buffer == 1), ERROR(EBADF, CLOSED, 0, &at_once, NULL), ERROR(EINVAL, fd, 8, &at_once, NULL);
}
SYSCALL(timerfd_gettime) { getting_case(number, SYS_timerfd_settime, timerfd_create(CLOCK_MONOTONIC, 0), plain(O_RDONLY)), ERROR(EBADF, CLOSED, &left); }
