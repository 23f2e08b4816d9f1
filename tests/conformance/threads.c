#include "check.h"
#include <linux/futex.h>

static pthread_mutex_t lock;
static long total;

static void make_lock(int robustness, int protocol) {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes), pthread_mutexattr_setrobust(&attributes, robustness);
  pthread_mutexattr_setprotocol(&attributes, protocol);
  EQUAL(pthread_mutex_init(&lock, &attributes), 0);
}

static void run_threads(int count, void *(*work)(void *)) {
  pthread_t threads[count];
  for (int i = 0; i < count; i++) EQUAL(pthread_create(&threads[i], 0, work, 0), 0);
  for (int i = 0; i < count; i++) EQUAL(pthread_join(threads[i], 0), 0);
}

static void *add(void *unused) {
  for (int i = 0; i < 50; i++) pthread_mutex_lock(&lock), total++, sched_yield(), pthread_mutex_unlock(&lock);
  return 0;
}

static void *die_holding_lock(void *unused) { return (void *)(long)pthread_mutex_lock(&lock); }

TEST(a_contended_lock_loses_no_waiter) {
  run_threads(16, add);
  EQUAL(total, 800);
}

TEST(nor_does_one_that_inherits_priority) {
  make_lock(PTHREAD_MUTEX_STALLED, PTHREAD_PRIO_INHERIT), run_threads(8, add);
  EQUAL(total, 400);
}

TEST(a_robust_lock_reports_its_owners_death) {
  make_lock(PTHREAD_MUTEX_ROBUST, PTHREAD_PRIO_NONE), run_threads(1, die_holding_lock);
  EQUAL(pthread_mutex_lock(&lock), EOWNERDEAD);
}

TEST(a_futex_in_shared_memory_wakes_another_process) {
  int *word = OK(mmap(0, PAGE, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  FAILS(syscall(SYS_futex, word, FUTEX_WAIT, 1, 0), EAGAIN);
  FAILS(syscall(SYS_futex, word, FUTEX_WAIT, 0, &(struct timespec){0, 1000}), ETIMEDOUT);
  pid_t child = CHILD(OK(syscall(SYS_futex, word, FUTEX_WAIT, 0, 0)));
  await_state(child, 'S');
  EQUAL(syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, 1), 0);
  while (!OK(syscall(SYS_futex, word, FUTEX_WAKE, 1))) sched_yield();
  EQUAL(reap(child), 0);
}

static void *spin(void *unused) {
  for (;;) __asm__ volatile("");
  return 0;
}

static void *outlive_leader(void *unused) {
  await_state(getpid(), 'Z');
  exit(9);
}

TEST(exit_ends_running_threads_and_a_process_outlives_its_leader) {
  pthread_t thread;
  pid_t child = CHILD(pthread_create(&thread, 0, spin, 0), pthread_create(&thread, 0, outlive_leader, 0), syscall(SYS_exit, 0));
  EQUAL(WEXITSTATUS(reap(child)), 9);
}

TEST(a_pinned_thread_finds_itself_on_its_core) {
  cpu_set_t allowed, one;
  OK(sched_getaffinity(0, sizeof allowed, &allowed));
  for (int core = 0; core < CPU_SETSIZE; core++) {
    if (!CPU_ISSET(core, &allowed)) continue;
    CPU_ZERO(&one);
    CPU_SET(core, &one);
    OK(sched_setaffinity(0, sizeof one, &one));
    EQUAL(sched_getcpu(), core);
  }
}

TEST(a_futex_is_awaited_requeued_and_woken_by_separate_calls) {
  enum { WAKE = 454, WAIT = 455, REQUEUE = 456, U32 = 2 };
  int *words = OK(mmap(0, PAGE, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  if (syscall(WAKE, words, 1L, 1, U32)) SKIP("this kernel has no futex_wake");
  FAILS(syscall(WAIT, words, 1L, 1L, U32, NULL, 0), EAGAIN);
  FAILS(syscall(WAIT, words, 0L, 1L, U32, &(struct timespec){0, 1}, CLOCK_MONOTONIC), ETIMEDOUT);
  FAILS(syscall(WAIT, words, 0L, 0L, U32, NULL, 0), EINVAL);
  FAILS(syscall(WAKE, words, 1L << 32, 1, U32), EINVAL);
  FAILS(syscall(WAKE, words, 1L, 1, 0), EINVAL);
  pid_t child = CHILD(OK(syscall(WAIT, words, 0L, 2L, U32, NULL, 0)));
  uint64_t pair[] = {0, (long)words, U32, 0, (long)(words + 1), U32};
  while (!OK(syscall(REQUEUE, pair, 0, 0, 1))) usleep(1000);
  CHECK(syscall(WAKE, words + 1, 1L, 1, U32) == 0 && syscall(WAKE, words + 1, 2L, 0, U32) == 0);
  CHECK(syscall(WAKE, words + 1, 2L, 1, U32) == 1 && reap(child) == 0);
}
