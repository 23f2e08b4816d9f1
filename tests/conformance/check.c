#include "check.h"
#include <stdarg.h>

volatile int signals;

void fail(const char *file, int line, const char *format, ...) {
  int error = errno;
  va_list arguments;
  va_start(arguments, format);
  printf("#  %s:%d: ", basename(file), line);
  errno = error;
  vprintf(format, arguments);
  puts("");
  exit(1);
}

int reap(pid_t child) {
  int status;
  EQUAL(TEMP_FAILURE_RETRY(waitpid(child, &status, __WALL)), child);
  return status;
}

int file_with(const char *path, const char *text) {
  int fd = OK(open(path, O_RDWR | O_CREAT | O_TRUNC, 0644));
  EQUAL(write(fd, text, strlen(text)), strlen(text));
  return fd;
}

const char *text_of(const char *path) {
  static char text[1 << 20];
  int fd = OK(open(path, O_RDONLY));
  size_t size = 0;
  for (ssize_t got; (got = OK(read(fd, text + size, sizeof text - 1 - size)));) size += got;
  text[size] = 0;
  close(fd);
  return text;
}

void expect_read(int fd, const char *text) {
  char got[256] = {0};
  OK(read(fd, got, sizeof got - 1));
  if (strcmp(got, text)) fail(__FILE__, __LINE__, "read \"%s\", not \"%s\"", got, text);
}

short events_of(int fd, int timeout_ms) {
  struct pollfd entry = {fd, POLLIN | POLLRDHUP | (timeout_ms ? 0 : POLLOUT)};
  OK(poll(&entry, 1, timeout_ms));
  return entry.revents;
}

long nanos(clockid_t clock) {
  struct timespec now;
  OK(clock_gettime(clock, &now));
  return now.tv_sec * 1000000000 + now.tv_nsec;
}

void block(int signal) {
  sigset_t set;
  sigemptyset(&set);
  sigaddset(&set, signal);
  OK(sigprocmask(SIG_BLOCK, &set, 0));
}

static void count(int signal) { signals++; }

void count_signal(int signal, int flags) {
  OK(sigaction(signal, &(struct sigaction){.sa_handler = count, .sa_flags = flags}, 0));
}

void await_state(pid_t pid, char state) {
  char path[32];
  sprintf(path, "/proc/%d/stat", pid);
  while (strrchr(text_of(path), ')')[2] != state) usleep(1000);
}

void enter_user_namespace(int more_flags) {
  char uid_map[32], gid_map[32];
  sprintf(uid_map, "0 %d 1", geteuid());
  sprintf(gid_map, "0 %d 1", getegid());
  if (unshare(CLONE_NEWUSER | more_flags) && errno == EPERM) SKIP("user namespaces are forbidden here");
  // A runtime that lacks this file should not fail every test that needs a namespace.
  if (!access("/proc/self/setgroups", F_OK)) close(file_with("/proc/self/setgroups", "deny"));
  close(file_with("/proc/self/uid_map", uid_map));
  close(file_with("/proc/self/gid_map", gid_map));
}
