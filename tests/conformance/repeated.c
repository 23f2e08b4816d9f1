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

// It makes a call only after a wait so long that the two sides must be sharing a core.
static void await_turn(_Atomic int *turn, int own) {
  for (long spins = 0; *turn != own; spins++)
    if (spins > 500000) sched_yield();
}

TEST(fstat_sees_a_write_that_follows_the_open) {
  int writer = file_with("file", "");
  _Atomic int *turn = share_a_turn();
  pid_t child = CHILD(OFTEN {
    await_turn(turn, 1);
    OK(write(writer, "x", 1));
    *turn = 0;
  });
  OFTEN {
    struct stat status;
    int fd = OK(open("file", O_RDONLY));
    *turn = 1;
    await_turn(turn, 0);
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
    await_turn(turn, 1);
    int writer = OK(open("file", O_WRONLY));
    OK(pwrite(writer, &(char){round}, 1, 1));
    OK(close(writer));
    *turn = 0;
  });
  OFTEN {
    char byte;
    int fd = OK(open("file", O_RDONLY));
    EQUAL(read(fd, &byte, 1), 1);
    *turn = 1;
    await_turn(turn, 0);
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

TEST(a_file_that_is_open_for_writing_shows_each_change) {
  OFTEN {
    struct stat status;
    int fd = OK(open("new", O_WRONLY | O_CREAT | O_TRUNC | (round % 2 ? O_APPEND : 0), 0600));
    EQUAL(OK(fstat(fd, &status)) + status.st_size, 0);
    CHECK(!isatty(fd) && errno == ENOTTY);
    EQUAL(lseek(fd, 3, SEEK_SET), 3);
    FAILS(read(fd, &(char){0}, round % 5 == 0), EBADF);
    // No event tells of a write through a name that is gone.
    OK(round % 3 ? rename("new", "file") : link("new", "file") + unlink("new"));
    EQUAL(OK(stat("file", &status)) + status.st_size, 0);
    EQUAL(write(fd, "x", 1), 1);
    EQUAL(OK(stat("file", &status)) + status.st_size, round % 2 ? 1 : 4);
    OK(ftruncate(fd, 7));
    EQUAL(OK(stat("file", &status)) + status.st_size, 7);
    OK(close(fd) + unlink("file"));
  }
}

static long list_once(int fd) { return syscall(SYS_getdents64, fd, (char[PAGE]){}, PAGE); }

TEST(a_directory_ends_only_until_anybody_rewinds_it) {
  OK(close(file_with("file", "")));
  int fd = OK(open(".", O_RDONLY)), other = OK(open(".", O_RDONLY));
  _Atomic int *turn = share_a_turn();
  pid_t child = CHILD(OFTEN {
    await_turn(turn, 1);
    OK(lseek(fd, 0, SEEK_SET));
    *turn = 0;
  });
  OFTEN {
    EQUAL(syscall(SYS_getdents64, fd, (char[24]){}, 24), 24);
    EQUAL(list_once(fd), 48);
    EQUAL(list_once(fd), 0);
    if (round == 499) EQUAL(list_once(other), 72);
    *turn = 1;
    await_turn(turn, 0);
  }
  EQUAL(reap(child), 0);
}

static void *list_what_the_other_opened(void *argument) {
  _Atomic int *turn = argument;
  for (int round = 0; round < 1000; round++) {
    await_turn(turn, 1);
    EQUAL(list_once(shared_fd), 48);
    *turn = 0;
  }
  return 0;
}

TEST(a_directory_does_not_end_where_the_last_with_its_number_did) {
  _Atomic int *turn = share_a_turn();
  pthread_t thread;
  CHECK(!pthread_create(&thread, 0, list_what_the_other_opened, turn));
  for (int round = 0; round < 1000; round++) {
    shared_fd = OK(open(".", O_RDONLY));
    *turn = 1;
    await_turn(turn, 0);
    OK(close(shared_fd));
  }
  CHECK(!pthread_join(thread, 0));
}

static void *clear_close_on_exec(void *argument) {
  _Atomic int *turn = argument;
  OFTEN {
    await_turn(turn, 1);
    if (round % 3 == 0) OK(fcntl(shared_fd, F_SETFD, 0));
    if (round % 3 == 1) OK(fcntl(shared_fd, F_SETFL, O_NONBLOCK));
    *turn = 0;
  }
  return 0;
}

TEST(a_new_directory_descriptor_shows_its_latest_flags) {
  _Atomic int *turn = share_a_turn();
  pthread_t thread;
  CHECK(!pthread_create(&thread, 0, clear_close_on_exec, turn));
  OFTEN {
    shared_fd = OK(open(".", O_RDONLY | O_DIRECTORY | (round % 2 ? O_CLOEXEC : 0)));
    *turn = 1;
    await_turn(turn, 0);
    EQUAL(fcntl(shared_fd, F_GETFL) & (O_DIRECTORY | O_NONBLOCK | O_CLOEXEC), O_DIRECTORY | (round % 3 == 1 ? O_NONBLOCK : 0));
    OK(fcntl(shared_fd, F_SETFD, round % 5 ? FD_CLOEXEC : 0));
    EQUAL(fcntl(shared_fd, F_GETFD), round % 5 != 0);
    OK(close(shared_fd));
  }
  CHECK(!pthread_join(thread, 0));
}

// An absolute path below the working directory. It makes no call after the first, and the next overwrites it.
static const char *below(const char *rest) {
  static char path[PAGE], *end;
  if (!end) end = strchr(getcwd(path, PAGE / 2), 0);
  strcpy(end, rest);
  return path;
}

static long read_link(const char *path) { return readlink(path, (char[64]){}, 64); }

// What realpath(3) asks about a path whose third name is missing.
static void resolve_missing(void) {
  FAILS(read_link(below("/a")), EINVAL);
  FAILS(read_link(below("/a/bb")), EINVAL);
  FAILS(read_link(below("/a/bb/cc")), ENOENT);
}

TEST(a_resolved_path_says_nothing_of_others_like_it) {
  OK(mkdir("a", 0700) + mkdir("a/bb", 0700) + symlink("x", "a/b") + symlink("xx", "a/bb/c") + symlink("xxx", "a/bb/ccc"));
  struct rlimit files;
  OK(getrlimit(RLIMIT_NOFILE, &files));
  OFTEN {
    if (round % 13 == 0) OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, files.rlim_max}));
    resolve_missing();
    switch (round % 13) {
      case 0:
        FAILS(open(below("/a/bb/cc"), O_RDONLY), EMFILE);
        OK(setrlimit(RLIMIT_NOFILE, &files));
        break;
      case 1: EQUAL(read_link(below("/a/b")), 1); break;
      case 2: EQUAL(read_link(below("/a/bb/c")), 2); break;
      case 3: EQUAL(read_link(below("/a/bb/ccc")), 3); break;
      case 4: FAILS(read_link(below("/a/bb/cc/d")), ENOENT); break;
      case 5: FAILS(open(below("/a/bb/cc/d"), O_RDONLY), ENOENT); break;
      case 6: OK(close(OK(open(below("/a/bb/cc"), O_RDONLY | O_CREAT, 0600))) + unlink("a/bb/cc")); break;
      case 7: FAILS(read_link(""), ENOENT); break;
      case 8: FAILS(syscall(SYS_readlink, below("/a/bb/cc"), "", 0), EINVAL); break;
      case 9: FAILS(syscall(SYS_readlink, 1L << 40, (char[64]){}, 64), EFAULT); break;
      case 10: FAILS(open(below("/a/bb/cc"), O_RDONLY | O_TMPFILE, 0600), EINVAL); break;
      case 11: OK(close(OK(open(below("/a/bb"), O_RDONLY)))); break;
      case 12: {
        char long_path[2 * PAGE] = {0};
        memset(stpcpy(long_path, below("/a/bb/cc")), '/', PAGE);
        FAILS(read_link(long_path), ENAMETOOLONG);
      }
    }
  }
}

TEST(a_resolved_path_shows_what_another_has_changed_since) {
  OK(mkdir("a", 0700) + mkdir("a/bb", 0700));
  _Atomic int *turn = share_a_turn();
  pid_t child = CHILD(OFTEN {
    await_turn(turn, 1);
    OK(round % 2 ? symlink("x", "a/bb/cc") : rename("a/bb", "a/old") + symlink("old", "a/bb"));
    *turn = 0;
  });
  OFTEN {
    resolve_missing();
    *turn = 1;
    await_turn(turn, 0);
    if (round % 4 < 2) FAILS(read_link(below("/a")), EINVAL);
    if (round % 2) EQUAL(read_link(below("/a/bb/cc")), 1);
    else EQUAL(read_link(below("/a/bb")), 3);
    OK(round % 2 ? unlink("a/bb/cc") : unlink("a/bb") + rename("a/old", "a/bb"));
  }
  EQUAL(reap(child), 0);
}

TEST(mapping_a_file_over_itself_shows_the_file) {
  make_pattern_file();
  int fd = OK(open("pattern", O_RDONLY));
  for (int way = 0; way < 3; way++) {
    unsigned char *pages = OK(mmap(0, 3 * PAGE, PROT_READ, MAP_PRIVATE, fd, 0));
    if (way == 1) OK(mprotect(pages, 3 * PAGE, READ_WRITE)), pages[PAGE]++, OK(mprotect(pages, 3 * PAGE, PROT_READ));
    int offset = way == 2 ? 2 * PAGE : PAGE;
    OK(mmap(pages + PAGE, PAGE, PROT_READ, MAP_PRIVATE | MAP_FIXED, fd, offset));
    CHECK(!memcmp(pages + PAGE, pattern + offset, PAGE) && !memcmp(pages, pattern, PAGE));
  }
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
