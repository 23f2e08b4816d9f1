// Calls that are made so often that a sandbox may begin to answer them by a short cut.
#include "check.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/file.h>
#include <sys/prctl.h>

#define OFTEN for (int round = 0; round < 500; round++)

TEST(a_new_descriptor_shows_its_own_file_and_position) {
  file_with("short", "1");
  file_with("long", "12345");
  OFTEN {
    struct stat status;
    int size = round % 2 ? 1 : 5, fd = OK(open(size == 1 ? "short" : "long", O_RDONLY));
    EQUAL(OK(fstat(fd, &status)) + status.st_size, size);
    EQUAL(lseek(fd, 0, SEEK_CUR), 0);
    CHECK(!isatty(fd) && errno == ENOTTY);
    if (round % 3 == 0) FAILS(fstat(fd, (void *)(1L << 40)), EFAULT);
    if (round % 5 == 0) FAILS(fstatat(fd, "name", &status, AT_EMPTY_PATH), ENOTDIR);
    if (round % 7 == 0) {
      expect_read(fd, size == 1 ? "1" : "12345");
      EQUAL(lseek(fd, 0, SEEK_CUR), size);
    }
    OK(close(fd));
    FAILS(fstat(fd, &status), EBADF);
    FAILS(close(fd), EBADF);
  }
}

TEST(fstat_sees_a_write_that_follows_the_open) {
  int writer = file_with("file", "");
  _Atomic int *turn = OK(mmap(0, PAGE, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  cpu_set_t cores;
  OK(sched_getaffinity(0, sizeof cores, &cores));
  if (CPU_COUNT(&cores) < 2) SKIP("it needs two cores");
  pid_t child = CHILD(OFTEN {
    while (*turn != 1) {}
    OK(write(writer, "x", 1));
    *turn = 0;
  });
  OFTEN {
    struct stat status;
    int fd = OK(open("file", O_RDONLY));
    for (*turn = 1; *turn;) {}
    EQUAL(OK(fstat(fd, &status)) + status.st_size, round + 1);
    OK(close(fd));
  }
  EQUAL(reap(child), 0);
}

TEST(close_frees_the_number_and_the_locks) {
  int other = file_with("file", "x"), first = OK(open("file", O_RDONLY));
  OK(close(first));
  OFTEN {
    EQUAL(open("file", O_RDONLY), first);
    if (round % 2) OK(flock(first, LOCK_EX));
    OK(close(first));
    if (round % 3 == 0) {
      EQUAL(dup2(other, first), first);
      EQUAL(pwrite(first, "x", 1, 0), 1);
      OK(close(first));
    }
    if (round % 50 == 0) EQUAL(reap(CHILD(FAILS(fcntl(first, F_GETFD), EBADF))), 0);
    OK(flock(other, LOCK_EX | LOCK_NB));
    OK(flock(other, LOCK_UN));
  }
}

static void *own_id(void *id) {
  OFTEN CHECK(gettid() != getpid());
  *(int *)id = gettid();
  return 0;
}

TEST(ids_are_those_of_the_caller) {
  pid_t self = getpid(), ids[2];
  OFTEN EQUAL(getpid(), self);
  EQUAL(reap(CHILD(CHECK(getpid() != self))), 0);
  for (int i = 0; i < 2; i++) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, 0, own_id, &ids[i]) && !pthread_join(thread, 0));
  }
  CHECK(ids[0] != ids[1]);
  uid_t user = geteuid();
  OFTEN EQUAL(geteuid(), user);
  if (user == 0 && seteuid(1) == 0) EQUAL(geteuid(), 1);
}

TEST(a_filter_sees_a_call_that_was_made_often) {
  OFTEN getpid();
  struct sock_filter code[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_getpid, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EIO),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
  OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, code}));
  OFTEN EQUAL(getpid(), -EIO);
}

TEST(a_query_shows_the_latest_action) {
  OFTEN {
    int chosen = SIGRTMIN + round % 8;
    signal(chosen, SIG_IGN);
    for (int number = SIGRTMIN; number <= SIGRTMAX; number++) {
      struct sigaction action;
      OK(sigaction(number, 0, &action));
      CHECK(action.sa_handler == (number == chosen ? SIG_IGN : SIG_DFL));
    }
    FAILS(syscall(SYS_rt_sigaction, 65, 0, &(struct sigaction){}, 8), EINVAL);
    signal(chosen, SIG_DFL);
  }
}

TEST(signals_reach_a_loop_of_such_calls) {
  count_signal(SIGALRM, 0);
  OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, 0));
  for (pid_t self = getpid(); signals < 100;) EQUAL(getpid(), self);
}
