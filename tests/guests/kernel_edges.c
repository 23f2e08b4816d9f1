// Corners of signals, fork and memory. It prints the same on Linux; `argv[1]` chooses one.
#define _GNU_SOURCE
#include <errno.h>
#include <linux/futex.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(ok) ((ok) ? (void)0 : (printf("line %d: %s\n", __LINE__, #ok), exit(1)))
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)

static volatile int signals;
static void count(int number) { signals++; }

static void fork_under_a_fast_timer(void) {
  CHECK(mmap(0, 200 << 20, PROT_READ | PROT_WRITE, ANONYMOUS | MAP_POPULATE, -1, 0) != MAP_FAILED);
  signal(SIGALRM, count);
  setitimer(ITIMER_REAL, &(struct itimerval){{0, 2000}, {0, 2000}}, 0);
  if (!fork()) _exit(7);
  int status;
  CHECK(wait(&status) > 0 && WEXITSTATUS(status) == 7);
}

static void a_restarted_wait_leaves_no_deadline_behind(void) {
  struct timespec start, end;
  int word = 0;
  usleep(1);
  if (!fork()) _exit((usleep(50000), kill(getppid(), SIGSTOP), usleep(50000), kill(getppid(), SIGCONT)));
  clock_gettime(CLOCK_MONOTONIC, &end);
  end.tv_sec++;
  CHECK(syscall(SYS_futex, &word, FUTEX_WAIT_BITSET_PRIVATE, 0, &end, 0, -1) == -1 && errno == ETIMEDOUT);
  clock_gettime(CLOCK_MONOTONIC, &start);
  usleep(100000);
  clock_gettime(CLOCK_MONOTONIC, &end);
  CHECK((end.tv_sec - start.tv_sec) * 1000000000 + end.tv_nsec - start.tv_nsec >= 100000000);
}

static void a_forged_timer_signal_queues_once(void) {
  sigset_t set;
  sigemptyset(&set), sigaddset(&set, SIGUSR1), sigprocmask(SIG_BLOCK, &set, 0), signal(SIGUSR1, count);
  for (int id = 0; id < 300; id++)
    CHECK(!syscall(SYS_rt_sigqueueinfo, getpid(), SIGUSR1, &(siginfo_t){.si_code = SI_TIMER, .si_timerid = id}));
  sigprocmask(SIG_UNBLOCK, &set, 0);
  CHECK(signals == 1);
}

// The host refuses to commit 32 TiB, after the Sentry has agreed.
static void a_refused_change_is_undone(void) {
  size_t huge = 1UL << 45;
  char *old_break = sbrk(0), *room = mmap(0, huge, PROT_NONE, ANONYMOUS, -1, 0);
  CHECK(room != MAP_FAILED && !munmap(room, huge));
  CHECK(mmap(room, huge, PROT_READ | PROT_WRITE, ANONYMOUS, -1, 0) == MAP_FAILED && errno == ENOMEM);
  CHECK(msync(room, 4096, MS_ASYNC) == -1 && errno == ENOMEM);
  CHECK(syscall(SYS_brk, old_break + (1UL << 43)) == (long)old_break && syscall(SYS_brk, 0) == (long)old_break);
}

static int descend(int depth) {
  volatile char frame[3000] = {1};
  raise(SIGUSR1);
  return depth ? descend(depth - 1) + frame[0] : 0;
}

static void the_stack_grows_under_a_signal_frame(void) {
  CHECK(!setrlimit(RLIMIT_STACK, &(struct rlimit){32 << 20, RLIM_INFINITY}));
  signal(SIGUSR1, count);
  CHECK(descend(3200) == 3200 && signals == 3201);
}

int main(int argc, char **argv) {
#define CASE(name) if (!strcmp(argv[1], #name)) return name(), !puts("done");
  CASE(fork_under_a_fast_timer)
  CASE(a_restarted_wait_leaves_no_deadline_behind)
  CASE(a_forged_timer_signal_queues_once)
  CASE(a_refused_change_is_undone)
  CASE(the_stack_grows_under_a_signal_frame)
  return 2;
}
