// The cases of single syscalls, written from the manual pages. Each has the call's main behaviour and its errors.
#pragma once
#include "check.h"

#ifndef SYS_cachestat
enum {
  SYS_cachestat = 451, SYS_fchmodat2, SYS_futex_wake = 454, SYS_futex_wait, SYS_futex_requeue, SYS_statmount, SYS_listmount,
  SYS_lsm_list_modules = 461, SYS_mseal
};
#endif

// The case `syscall.NAME`. It starts with no capability that overrides a check, and with the file `plain`, which holds "hello".
#define SYSCALL(name)                                                                                          \
  static void case_##name(long number);                                                                        \
  static void run_##name(void) { set_up_case(), case_##name(SYS_##name); }                                     \
  __attribute__((constructor)) static void add_##name(void) { add_test("syscall", #name, run_##name); }        \
  static void case_##name(long number)

// These make the case's syscall. CALL must succeed, and gives the result.
#define RAW(...) syscall(number __VA_OPT__(,) __VA_ARGS__)
#define CALL(...) expect_success(__FILE__, __LINE__, #__VA_ARGS__, RAW(__VA_ARGS__))
#define GIVES(result, ...) expect_result(__FILE__, __LINE__, #__VA_ARGS__, CALL(__VA_ARGS__), (long)(result))
#define ERROR(error, ...) expect_error(__FILE__, __LINE__, #__VA_ARGS__, RAW(__VA_ARGS__), error)

// Each makes the call once for every way in which `path`, `at` or `fd` can be bad.
#define PATH_ERRORS(...) for (int i = 0; i < BAD_PATHS; i++) { const char *path = bad_path(i); ERROR(path_errors[i], __VA_ARGS__); }
#define AT_ERRORS(...) do { \
  int at = AT_FDCWD; const char *path = "name"; \
  PATH_ERRORS(__VA_ARGS__) \
  at = CLOSED, ERROR(EBADF, __VA_ARGS__), at = plain(O_RDONLY), ERROR(ENOTDIR, __VA_ARGS__); } while (0)
#define FD_ERRORS(...) do { int fd = CLOSED; ERROR(EBADF, __VA_ARGS__), fd = plain(O_PATH), ERROR(EBADF, __VA_ARGS__); } while (0)

#define BAD ((void *)8)
#define NOW (&(struct timespec){0, 0})
#define SOON (&(struct timespec){0, 1000000})
#define BAD_TIME (&(struct timespec){0, 1000000000})
enum { CLOSED = 999, NO_PID = 0x3fffffff, BAD_PATHS = 6, BAD_FLAG = 1 << 28, SIGSET_SIZE = 8 };

extern char buffer[4 * PAGE];
extern const int path_errors[BAD_PATHS];
const char *bad_path(int index);
void set_up_case(void);
long expect_success(const char *file, int line, const char *arguments, long result);
void expect_result(const char *file, int line, const char *arguments, long result, long wanted);
void expect_error(const char *file, int line, const char *arguments, long result, int wanted);

int plain(int flags);
// One end of a new pipe that holds `text`. The other stays open.
int pipe_end(int end, const char *text);
struct stat status_of(const char *path);
int closes_on_exec(int fd);
char *new_pages(int count);
// Lowers `RLIMIT_NOFILE` so that no descriptor is free.
void use_up_descriptors(void);
// Has a signal with a handler interrupt each wait from now on.
void interrupt_waits(void);
// A child that waits to be killed, at the latest when the case ends.
pid_t idle_child(void);
