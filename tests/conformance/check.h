// What every conformance test uses. A test runs in a process, a session and an empty directory of its own.
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { PAGE = 4096, SKIPPED = 77 };
#define READ_WRITE (PROT_READ | PROT_WRITE)
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)

extern const char *test_name;
extern int is_tap;
void add_test(const char *file, const char *name, void (*run)(void));
_Noreturn void fail(const char *file, int line, const char *format, ...);

#define TEST(name)                                                                        \
  static void name(void);                                                                 \
  __attribute__((constructor)) static void add_##name(void) { add_test(__FILE__, #name, name); } \
  static void name(void)

#define SKIP(why) (printf(is_tap ? "ok - %s # SKIP %s\n" : "SKIP %s: %s\n", test_name, why), exit(SKIPPED))
#define CHECK(holds) ((holds) ? (void)0 : fail(__FILE__, __LINE__, "%s (errno %d)", #holds, errno))
#define EQUAL(got, wanted) ({ \
  long got_ = (long)(got), wanted_ = (long)(wanted); \
  if (got_ != wanted_) fail(__FILE__, __LINE__, "%s is %ld, not %ld (errno %d)", #got, got_, wanted_, errno); })
// A call that must succeed, and its result.
#define OK(call) ({ \
  __auto_type result_ = (call); \
  if ((long)result_ == -1) fail(__FILE__, __LINE__, "%s: %m", #call); \
  result_; })
#define FAILS(call, error) ({ \
  long result_ = (long)(call); \
  if (result_ != -1 || errno != (error)) fail(__FILE__, __LINE__, "%s gave %ld (%m), not %s", #call, result_, #error); })
// Runs the statements in a child process, and gives its id.
#define CHILD(...) ({ \
  pid_t child_ = OK(fork()); \
  if (!child_) { __VA_ARGS__; exit(0); } \
  child_; })

// The wait status of a child.
int reap(pid_t child);
// Creates a file, and returns it open for reading and writing, at its end.
int file_with(const char *path, const char *text);
// The first MiB of a file. The next call overwrites it.
const char *text_of(const char *path);
// Reads once, and checks what comes.
void expect_read(int fd, const char *text);
short events_of(int fd, int timeout_ms);
long nanos(clockid_t clock);
void block(int signal);
// Installs a handler that only counts.
void count_signal(int signal, int flags);
extern volatile int signals;
void await_state(pid_t pid, char state);
// Skips the test if the host does not let users make namespaces.
void enter_user_namespace(int more_flags);
