// The least that the host charges for cloison's mechanisms, with no Sentry or gofer behind them. Prints microseconds.
// It makes and removes a file in the working directory, and needs two cores.
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MUST(ok) do { if (!(ok)) { perror(#ok); exit(1); } } while (0)
#define TIMES for (int round = 0; round < ROUNDS; round++)

enum { ROUNDS = 20000 };
static char buffer[4096];

static void pin(int cpu) {
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(cpu, &set);
  MUST(sched_setaffinity(0, sizeof set, &set) == 0);
}

static void pass_turn(atomic_int *turn, int to) {
  *turn = to;
  syscall(SYS_futex, turn, FUTEX_WAKE, 1);
}

static void await_turn(atomic_int *turn, int own) {
  while (*turn != own) syscall(SYS_futex, turn, FUTEX_WAIT, !own, NULL);
}

static atomic_int *shared_word(void) { return mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0); }

static void hand_off(void) {
  atomic_int *turn = shared_word();
  if (fork() == 0) {
    TIMES await_turn(turn, 1), pass_turn(turn, 0);
    _exit(0);
  }
  TIMES pass_turn(turn, 1), await_turn(turn, 0);
}

static void hand_off_to_spinner(void) {
  atomic_int *turn = shared_word();
  if (fork() == 0) {
    pin(1);
    TIMES for (int asked = 1; !atomic_compare_exchange_strong(turn, &asked, 0); asked = 1) while (!*turn) {}
    _exit(0);
  }
  TIMES for (*turn = 1; *turn;) {}
}

static int create(void) { return open("floor.new", O_RDWR | O_CREAT | O_EXCL, 0600); }

static void fill_and_close(int fd) { MUST(write(fd, buffer, sizeof buffer) == sizeof buffer && close(fd) == 0); }

static void create_directly(void) {
  TIMES {
    fill_and_close(create());
    MUST(unlink("floor.new") == 0);
  }
}

static void read_events(int watcher) {
  int size;
  MUST(ioctl(watcher, FIONREAD, &size) == 0 && (size == 0 || read(watcher, buffer, sizeof buffer) > 0));
}

static void create_through_gofer(void) {
  int requests[2], replies[2], sockets[2], watcher = inotify_init1(0);
  MUST(pipe(requests) == 0 && pipe(replies) == 0 && socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0);
  MUST(inotify_add_watch(watcher, ".", IN_CREATE | IN_DELETE | IN_MODIFY | IN_CLOSE_WRITE) >= 0);
  struct { struct cmsghdr header; int fd; } rights = {{CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
  struct msghdr message = {0, 0, &(struct iovec){buffer, 1}, 1, &rights, sizeof rights};
  if (fork() == 0) {
    TIMES {
      MUST(read(requests[0], buffer, 1) == 1 && (rights.fd = create()) >= 0 && sendmsg(sockets[0], &message, 0) == 1);
      MUST(close(rights.fd) == 0 && write(replies[1], buffer, 1) == 1);
      MUST(read(requests[0], buffer, 1) == 1 && unlink("floor.new") == 0 && write(replies[1], buffer, 1) == 1);
    }
    _exit(0);
  }
  TIMES {
    read_events(watcher);
    MUST(write(requests[1], buffer, 1) == 1 && read(replies[0], buffer, 1) == 1 && recvmsg(sockets[1], &message, 0) == 1);
    fill_and_close(rights.fd);
    read_events(watcher);
    MUST(write(requests[1], buffer, 1) == 1 && read(replies[0], buffer, 1) == 1);
  }
}

static int ascending(const void *a, const void *b) { return *(double *)a < *(double *)b ? -1 : 1; }

// Runs so many copies on one core, and prints the median of five tries.
static void measure(const char *name, void (*run)(void), int copies) {
  double times[5];
  for (int try = 0; try < 5; try++) {
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int copy = 0; copy < copies; copy++)
      if (fork() == 0) run(), wait(0), _exit(0);
    for (int status; wait(&status) > 0;) MUST(status == 0);
    clock_gettime(CLOCK_MONOTONIC, &end);
    times[try] = ((end.tv_sec - start.tv_sec) * 1e6 + (end.tv_nsec - start.tv_nsec) / 1e3) / ROUNDS / copies;
  }
  qsort(times, 5, sizeof *times, ascending);
  printf("%-44s %6.2f\n", name, times[2]);
}

int main(void) {
  pin(0);
  measure("hand-off to a spinner", hand_off_to_spinner, 1);
  measure("hand-off within a core", hand_off, 1);
  measure("the same, among four pairs", hand_off, 4);
  measure("create-write-unlink", create_directly, 1);
  measure("the same, through a second process", create_through_gofer, 1);
}
