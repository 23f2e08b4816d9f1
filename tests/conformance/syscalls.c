#include "syscalls.h"
#include <linux/capability.h>
#include <sys/prctl.h>

char buffer[4 * PAGE];
const int path_errors[] = {ENOENT, ENOTDIR, ELOOP, ENAMETOOLONG, EFAULT, EACCES};

const char *bad_path(int index) {
  static char too_long[2 * PAGE];
  if (!*too_long) memset(too_long, 'x', sizeof too_long - 1), OK(symlink("loop", "loop")), OK(mkdir("closed", 0600));
  return (const char *[]){"missing/name", "plain/name", "loop/name", too_long, BAD, "closed/name"}[index];
}

void set_up_case(void) {
  struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3};
  struct __user_cap_data_struct sets[2];
  OK(syscall(SYS_capget, &header, sets));
  // Root needs this one to map itself into a user namespace.
  uint32_t kept = sets[0].permitted & 1u << CAP_SETFCAP;
  OK(syscall(SYS_capset, &header, (struct __user_cap_data_struct[2]){{kept, kept}}));
  close(file_with("plain", "hello"));
}

long expect_success(const char *file, int line, const char *arguments, long result) {
  if (result == -1) fail(file, line, "(%s): %m", arguments);
  return result;
}

void expect_result(const char *file, int line, const char *arguments, long result, long wanted) {
  if (result != wanted) fail(file, line, "(%s) gave %ld, not %ld", arguments, result, wanted);
}

void expect_error(const char *file, int line, const char *arguments, long result, int wanted) {
  if (result != -1) fail(file, line, "(%s) gave %ld, not %s", arguments, result, strerrorname_np(wanted));
  if (errno != wanted) fail(file, line, "(%s) gave %s, not %s", arguments, strerrorname_np(errno), strerrorname_np(wanted));
}

int plain(int flags) { return OK(open("plain", flags)); }

int pipe_end(int end, const char *text) {
  int ends[2];
  OK(pipe(ends)), OK(write(ends[1], text, strlen(text)));
  return ends[end];
}

struct stat status_of(const char *path) {
  struct stat status;
  OK(lstat(path, &status));
  return status;
}

int closes_on_exec(int fd) { return OK(fcntl(fd, F_GETFD)) == FD_CLOEXEC; }

char *new_pages(int count) { return OK(mmap(0, count * PAGE, READ_WRITE, ANONYMOUS, -1, 0)); }

void use_up_descriptors(void) { OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, 0})); }

void interrupt_waits(void) {
  count_signal(SIGALRM, 0);
  OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 20000}, {0, 2000}}, 0));
}

pid_t idle_child(void) {
  pid_t parent = getpid();
  return CHILD(OK(prctl(PR_SET_PDEATHSIG, SIGKILL)); while (getppid() == parent) pause());
}
