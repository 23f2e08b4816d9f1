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

// Two sides take turns with no call in between, so only the calls under test could tell one of the other.
static _Atomic int *share_a_turn(void) {
  cpu_set_t cores;
  OK(sched_getaffinity(0, sizeof cores, &cores));
  if (CPU_COUNT(&cores) < 2) SKIP("it needs two cores");
  return OK(mmap(0, PAGE, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
}

TEST(fstat_sees_a_write_that_follows_the_open) {
  int writer = file_with("file", "");
  _Atomic int *turn = share_a_turn();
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

enum { PATTERN_SIZE = 3 * PAGE + 100 };
static unsigned char pattern[PATTERN_SIZE];

static void make_pattern_file(void) {
  for (int i = 0; i < PATTERN_SIZE; i++) pattern[i] = i % 251;
  int fd = file_with("pattern", "");
  EQUAL(write(fd, pattern, PATTERN_SIZE), PATTERN_SIZE);
  OK(close(fd));
}

static void *idle(void *unused) {
  for (;;) pause();
  return unused;
}

TEST(small_reads_and_seeks_follow_a_model) {
  make_pattern_file();
  OFTEN {
    if (round == 250) CHECK(!pthread_create(&(pthread_t){0}, 0, idle, 0));
    int fd = OK(open("pattern", O_RDONLY));
    for (long step = 0, position = 0; step < 30; step++) {
      unsigned char bytes[PAGE + 1];
      long size = rand() % (rand() % 8 ? 300 : PAGE), at = rand() % 2 ? position : rand() % (PATTERN_SIZE + 50);
      long kind = rand() % 8, from = kind == 0 ? at : position, left = from < PATTERN_SIZE ? PATTERN_SIZE - from : 0;
      if (kind <= 3) {
        long count = size < left ? size : left;
        bytes[count] = 255;
        EQUAL(kind == 0 ? pread(fd, bytes, size, at) : read(fd, bytes, size), count);
        CHECK(bytes[count] == 255 && (!count || !memcmp(bytes, pattern + from, count)));
        position += kind == 0 ? 0 : count;
      } else if (kind == 4) EQUAL(lseek(fd, at, SEEK_SET), position = at);
      else if (kind == 5) EQUAL(lseek(fd, at - from, SEEK_CUR), position = at);
      else if (kind == 6) FAILS(lseek(fd, -position - 1, SEEK_CUR), EINVAL);
      else if (left) FAILS(read(fd, (void *)(1L << 40), 1), EFAULT);
      if (step % 10 == 9) FAILS(pread(fd, bytes, 1, -1), EINVAL);
    }
    OK(close(fd));
    FAILS(read(fd, &(char){0}, 1), EBADF);
    FAILS(lseek(fd, 0, SEEK_SET), EBADF);
  }
}

static long sum_of_the_rest(int fd) {
  long sum = 0;
  for (unsigned char byte; OK(read(fd, &byte, 1));) sum += byte + 1000;
  return sum;
}

TEST(readers_of_one_description_get_each_byte_once) {
  make_pattern_file();
  _Atomic long *sum = OK(mmap(0, PAGE, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  long whole = sum_of_the_rest(OK(open("pattern", O_RDONLY)));
  for (int round = 0; round < 5; round++) {
    int fd = OK(open("pattern", O_RDONLY));
    *sum = 0;
    pid_t child = CHILD(*sum += sum_of_the_rest(fd));
    *sum += sum_of_the_rest(fd);
    EQUAL(reap(child), 0);
    EQUAL(*sum, whole);
  }
}

TEST(a_read_sees_a_write_that_follows_the_last_read) {
  OK(close(file_with("file", "ab")));
  _Atomic int *turn = share_a_turn();
  pid_t child = CHILD(OFTEN {
    while (*turn != 1) {}
    int writer = OK(open("file", O_WRONLY));
    OK(pwrite(writer, &(char){round}, 1, 1));
    OK(close(writer));
    *turn = 0;
  });
  OFTEN {
    char byte;
    int fd = OK(open("file", O_RDONLY));
    EQUAL(read(fd, &byte, 1), 1);
    for (*turn = 1; *turn;) {}
    CHECK(read(fd, &byte, 1) == 1 && byte == (char)round);
    OK(close(fd));
  }
  EQUAL(reap(child), 0);
}

TEST(a_read_sees_a_store_through_a_mapping) {
  int writer = file_with("file", "ab");
  volatile char *mapped = OK(mmap(0, PAGE, READ_WRITE, MAP_SHARED, writer, 0));
  OK(close(writer));
  OFTEN {
    char byte;
    int fd = OK(open("file", O_RDONLY));
    EQUAL(read(fd, &byte, 1), 1);
    mapped[1] = round;
    CHECK(read(fd, &byte, 1) == 1 && byte == (char)round);
    OK(close(fd));
  }
}

static int shared_fd;

static void *use_what_the_other_opened(void *argument) {
  _Atomic int *turn = argument;
  OFTEN {
    while (*turn != 1) {}
    if (round % 3 == 0) FAILS(fcntl(shared_fd, F_GETFD), EBADF);
    if (round % 3 == 1) expect_read(shared_fd, "bc");
    if (round % 3 == 2) OK(close(shared_fd));
    *turn = 0;
  }
  return 0;
}

TEST(threads_see_each_others_reads_and_closes) {
  OK(close(file_with("file", "abc")));
  _Atomic int *turn = share_a_turn();
  pthread_t thread;
  CHECK(!pthread_create(&thread, 0, use_what_the_other_opened, turn));
  OFTEN {
    char byte;
    shared_fd = OK(open("file", O_RDONLY));
    EQUAL(read(shared_fd, &byte, 1), 1);
    if (round % 3 == 0) OK(close(shared_fd));
    for (*turn = 1; *turn;) {}
    if (round % 3 == 1) CHECK(read(shared_fd, &byte, 1) == 0 && close(shared_fd) == 0);
    if (round % 6 == 2) FAILS(read(shared_fd, &byte, 1), EBADF);
    FAILS(close(shared_fd), EBADF);
  }
  CHECK(!pthread_join(thread, 0));
}

TEST(an_open_alone_does_not_count_as_an_access) {
  OK(close(file_with("file", "abc")));
  OFTEN {
    struct stat status;
    OK(utimensat(AT_FDCWD, "file", (struct timespec[]){{1000}, {2000}}, 0));
    int fd = OK(open("file", O_RDONLY));
    if (round % 2) expect_read(fd, "abc");
    OK(close(fd));
    if (round % 2 == 0) EQUAL(OK(stat("file", &status)) + status.st_atime, 1000);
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

// The child closes a file, and then makes no call while the parent looks.
#define AFTER_ANOTHERS_CLOSE(look) ({ \
  _Atomic int *turn = share_a_turn(); \
  pid_t child = CHILD(OFTEN { \
    int fd = OK(open("file", O_RDONLY)); \
    OK(close(fd)); \
    if (round >= 490) for (*turn = fd; *turn;) {} \
  }); \
  for (int round = 0; round < 10; round++) { \
    while (!*turn) sched_yield(); \
    look; \
    *turn = 0; \
  } \
  EQUAL(reap(child), 0); })

TEST(a_closed_file_does_not_stand_in_the_way_of_a_lease) {
  int own = file_with("file", "x");
  AFTER_ANOTHERS_CLOSE((OK(fcntl(own, F_SETLEASE, F_WRLCK)), OK(fcntl(own, F_SETLEASE, F_UNLCK))));
}

TEST(a_closed_file_is_gone_from_proc) {
  char path[64];
  OK(close(file_with("file", "x")));
  AFTER_ANOTHERS_CLOSE((sprintf(path, "/proc/%d/fd/%d", child, *turn), FAILS(access(path, F_OK), ENOENT)));
}

TEST(a_lock_goes_with_the_last_mapping_of_its_file) {
  make_pattern_file();
  int other = OK(open("pattern", O_RDONLY));
  // Text is patched only once its file is no longer new.
  usleep(40000);
  for (int way = 0; way < 8; way++) {
    int fd = OK(open("pattern", O_RDONLY));
    OK(flock(fd, LOCK_EX));
    char *pages = mmap(0, 2 * PAGE, way & 4 ? PROT_READ | PROT_EXEC : PROT_READ, MAP_PRIVATE, fd, 0);
    if (pages == MAP_FAILED) SKIP("programs cannot be mapped here");
    OK(close(fd));
    FAILS(flock(other, LOCK_EX | LOCK_NB), EAGAIN);
    if (way & 1) OK(munmap(pages + PAGE, PAGE));
    int size = way & 1 ? PAGE : 2 * PAGE;
    if (way & 2) OK(mmap(pages, size, PROT_NONE, ANONYMOUS | MAP_FIXED, -1, 0));
    else OK(munmap(pages, size));
    OK(flock(other, LOCK_EX | LOCK_NB));
    OK(flock(other, LOCK_UN));
  }
}

TEST(a_reader_of_proc_does_not_change_who_has_a_lock) {
  int fd = file_with("file", "x");
  _Atomic pid_t *watched = (void *)share_a_turn();
  pid_t reader = CHILD(for (char path[64];;) {
    sprintf(path, "/proc/%d/fd", *watched);
    int listing = open(path, O_RDONLY);
    syscall(SYS_getdents64, listing, (char[64]){}, 64);
    close(listing);
  });
  for (int round = 0; round < 20; round++) {
    int input[2], output[2];
    OK(pipe2(input, O_CLOEXEC));
    OK(pipe2(output, O_CLOEXEC));
    pid_t child = CHILD({
      for (int i = 0; i < 500; i++) OK(dup(0));
      OK(lockf(fd, F_TLOCK, 0));
      *watched = getpid();
      OK(dup2(input[0], 0) + dup2(output[1], 1));
      OK(execlp("cat", "cat", NULL));
    });
    EQUAL(write(input[1], "x", 1), 1);
    expect_read(output[0], "x");
    struct flock lock = {F_WRLCK};
    EQUAL(OK(fcntl(fd, F_GETLK, &lock)) + lock.l_pid, child);
    for (int i = 0; i < 2; i++) close(input[i]), close(output[i]);
    EQUAL(reap(child), 0);
    OK(lockf(fd, F_TEST, 0));
  }
  kill(reader, SIGKILL);
  reap(reader);
}
