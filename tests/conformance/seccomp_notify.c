#include "check.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>

enum { LISTEN = SECCOMP_FILTER_FLAG_NEW_LISTENER, WAIT_KILLABLY = 1 << 5 };

// Has a listener decide on getpgid(2).
static int install(int flags) {
  struct sock_filter code[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_getpgid, 0, 1),
      BPF_STMT(BPF_RET, SECCOMP_RET_USER_NOTIF), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)};
  OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
  return syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &(struct sock_fprog){4, code});
}

// Linux gives a process's filters only one listener, and the first may be that of what runs these tests.
static int listener_with(int flags) {
  int listener = install(LISTEN | flags);
  if (listener < 0 && errno == EBUSY) SKIP("it runs under a listener");
  if (listener < 0 && errno == EINVAL && flags) SKIP("this kernel lacks the flag");
  return OK(listener);
}

static struct seccomp_notif receive(int listener) {
  struct seccomp_notif call = {0};
  OK(ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call));
  return call;
}

static int answer(int listener, uint64_t id, long value, int error, int flags) {
  return ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &(struct seccomp_notif_resp){id, value, error, flags});
}

TEST(a_listener_answers_fails_or_continues_a_call) {
  struct seccomp_notif_sizes sizes;
  OK(syscall(SYS_seccomp, SECCOMP_GET_NOTIF_SIZES, 0, &sizes));
  CHECK(sizes.seccomp_notif == 80 && sizes.seccomp_notif_resp == 24 && sizes.seccomp_data == 64);
  int listener = listener_with(0);
  CHECK(fcntl(listener, F_GETFD) == FD_CLOEXEC && !events_of(listener, 0));
  pid_t child = CHILD(EQUAL(getpgid(77), 123); FAILS(getpgid(0), EDOM); EQUAL(getpgid(0), getpgrp()));
  OK(poll(&(struct pollfd){listener, POLLIN}, 1, -1));
  FAILS(ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &(struct seccomp_notif){.pid = 1}), EINVAL);
  struct seccomp_notif call = receive(listener);
  CHECK(call.pid == child && call.data.nr == SYS_getpgid && call.data.args[0] == 77);
  EQUAL(events_of(listener, 0), POLLOUT);
  OK(ioctl(listener, SECCOMP_IOCTL_NOTIF_ID_VALID, &call.id));
  FAILS(answer(listener, call.id + 1, 0, 0, 0), ENOENT);
  FAILS(answer(listener, call.id, 1, 0, SECCOMP_USER_NOTIF_FLAG_CONTINUE), EINVAL);
  OK(answer(listener, call.id, 123, 0, 0));
  FAILS(ioctl(listener, SECCOMP_IOCTL_NOTIF_ID_VALID, &call.id), ENOENT);
  OK(answer(listener, receive(listener).id, 5, -EDOM, 0));
  OK(answer(listener, receive(listener).id, 0, 0, SECCOMP_USER_NOTIF_FLAG_CONTINUE));
  EQUAL(reap(child), 0);
}

TEST(a_process_has_one_open_listener) {
  FAILS(install(LISTEN | SECCOMP_FILTER_FLAG_TSYNC), EINVAL);
  FAILS(install(WAIT_KILLABLY), EINVAL);
  int listener = listener_with(0);
  FAILS(install(LISTEN), EBUSY);
  pid_t child = CHILD(close(listener); FAILS(getpgid(0), ENOSYS));
  receive(listener), OK(close(listener));
  EQUAL(reap(child), 0);
  FAILS(getpgid(0), ENOSYS);
  EQUAL(install(LISTEN), listener);
}

TEST(a_listener_adds_descriptors) {
  int listener = listener_with(0);
  pid_t child = CHILD(int fd = OK(getpgid(0)); EQUAL(lseek(fd, 0, SEEK_CUR), 3); EQUAL(fcntl(40, F_GETFD), FD_CLOEXEC));
  struct seccomp_notif_addfd add = {receive(listener).id, 0, file_with("file", "abc"), 40, O_CLOEXEC};
  FAILS(ioctl(listener, SECCOMP_IOCTL_NOTIF_ADDFD, &add), EINVAL);
  add.flags = SECCOMP_ADDFD_FLAG_SETFD;
  EQUAL(ioctl(listener, SECCOMP_IOCTL_NOTIF_ADDFD, &add), 40);
  FAILS(ioctl(listener, SECCOMP_IOCTL_NOTIF_ADDFD, &(struct seccomp_notif_addfd){add.id, 0, 99}), EBADF);
  add.flags = SECCOMP_ADDFD_FLAG_SEND, add.newfd = 0;
  EQUAL(ioctl(listener, SECCOMP_IOCTL_NOTIF_ADDFD, &add), add.srcfd);
  EQUAL(reap(child), 0);
  FAILS(ioctl(listener, SECCOMP_IOCTL_NOTIF_ADDFD, &add), ENOENT);
}

TEST(a_signal_interrupts_or_restarts_a_held_call) {
  int listener = listener_with(0);
  count_signal(SIGUSR1, SA_RESTART), count_signal(SIGUSR2, 0);
  pid_t child = CHILD(FAILS(getpgid(0), EINTR); EQUAL(signals, 2));
  uint64_t first = receive(listener).id;
  OK(kill(child, SIGUSR1));
  CHECK(receive(listener).id != first);
  FAILS(answer(listener, first, 0, 0, 0), ENOENT);
  OK(kill(child, SIGUSR2));
  EQUAL(reap(child), 0);
}

TEST(only_death_ends_a_killable_wait) {
  int listener = listener_with(WAIT_KILLABLY);
  count_signal(SIGUSR1, 0);
  pid_t child = CHILD(EQUAL(getpgid(0), 9); EQUAL(signals, 1); getpgid(0));
  uint64_t id = receive(listener).id;
  OK(kill(child, SIGUSR1)), usleep(10000), OK(answer(listener, id, 9, 0, 0));
  id = receive(listener).id;
  OK(kill(child, SIGKILL));
  EQUAL(reap(child), SIGKILL);
  FAILS(answer(listener, id, 0, 0, 0), ENOENT);
}

TEST(a_listener_hangs_up_after_its_last_task) {
  int listener = OK(dup(0));
  OK(close(listener));
  pid_t child = OK(syscall(SYS_clone, CLONE_FILES | SIGCHLD, 0, 0, 0, 0));
  if (!child) _exit(install(LISTEN) != listener);
  if (reap(child)) SKIP("it runs under a listener");
  EQUAL(events_of(listener, -1), POLLHUP);
}
