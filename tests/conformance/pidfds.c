// pidfds of threads and of sockets' peers, and what they lead to.
#include "check.h"
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/vfs.h>

enum { THREAD = O_EXCL, TO_THREAD = 1, TO_PROCESS = 2, TO_GROUP = 4, PASSPIDFD = 76, PEERPIDFD = 77, PIDFD_MESSAGE = 4 };

static int pid_of(int pidfd) {
  char path[40];
  return sprintf(path, "/proc/self/fdinfo/%d", pidfd), atoi(strstr(text_of(path), "\nPid:") + 5);
}

static int tids[2];
// Reports its id, and returns the code of the first SIGUSR1 that it can take.
static void *take_signal(void *unused) {
  int tid = gettid();
  siginfo_t info;
  OK(write(tids[1], &tid, sizeof tid)), OK(syscall(SYS_rt_sigtimedwait, &(uint64_t){1 << (SIGUSR1 - 1)}, &info, 0, 8));
  return (void *)(long)info.si_code;
}

static int start_thread(pthread_t *thread, int *tid) {
  block(SIGUSR1), OK(pipe(tids)), pthread_create(thread, 0, take_signal, 0), OK(read(tids[0], tid, sizeof *tid));
  int fd = syscall(SYS_pidfd_open, *tid, THREAD);
  if (fd < 0 && errno == EINVAL) SKIP("this kernel has no PIDFD_THREAD");
  return OK(fd);
}

TEST(a_pidfd_can_name_a_thread) {
  pthread_t thread;
  siginfo_t info;
  void *code;
  int tid, fd = start_thread(&thread, &tid);
  CHECK(syscall(SYS_pidfd_open, tid, 0) == -1 && !events_of(fd, 0) && fcntl(fd, F_GETFL) & THREAD), EQUAL(pid_of(fd), tid);
  OK(syscall(SYS_pidfd_getfd, fd, tids[0], 0)), FAILS(waitid(P_PIDFD, fd, &info, WEXITED), ECHILD);
  FAILS(syscall(SYS_pidfd_send_signal, fd, SIGUSR1, 0, TO_THREAD | TO_PROCESS), EINVAL);
  OK(syscall(SYS_pidfd_send_signal, fd, SIGUSR1, 0, 0)), CHECK(events_of(fd, -1) & POLLIN);
  pthread_join(thread, &code), EQUAL(code, SI_TKILL);
  while (!(events_of(fd, 0) & POLLHUP)) usleep(1000);
  FAILS(syscall(SYS_pidfd_send_signal, fd, 0, 0, 0), ESRCH), EQUAL(pid_of(fd), -1);
}

TEST(a_signal_through_a_pidfd_has_a_scope) {
  pthread_t thread;
  void *code;
  int tid, fd = start_thread(&thread, &tid);
  OK(syscall(SYS_pidfd_send_signal, fd, SIGUSR1, 0, TO_PROCESS)), pthread_join(thread, &code), EQUAL(code, SI_USER);
  pid_t leader = CHILD(pause()), member = CHILD(pause());
  OK(setpgid(leader, leader)), OK(setpgid(member, leader));
  FAILS(syscall(SYS_pidfd_send_signal, syscall(SYS_pidfd_open, member, 0), SIGTERM, 0, TO_GROUP), ESRCH);
  OK(syscall(SYS_pidfd_send_signal, syscall(SYS_pidfd_open, leader, 0), SIGTERM, 0, TO_GROUP));
  EQUAL(reap(leader), SIGTERM), EQUAL(reap(member), SIGTERM);
}

TEST(a_socket_gives_a_pidfd_of_its_peer) {
  struct sockaddr_un address = {AF_UNIX, "socket"};
  int fd, listener = OK(socket(AF_UNIX, SOCK_STREAM, 0));
  socklen_t size = sizeof fd;
  if (setsockopt(listener, SOL_SOCKET, PASSPIDFD, &(int){1}, size)) SKIP("this kernel has no SO_PASSPIDFD");
  FAILS(getsockopt(listener, SOL_SOCKET, PEERPIDFD, &fd, &size), ENODATA);
  OK(bind(listener, (void *)&address, sizeof address)), OK(listen(listener, 1));
  pid_t child = CHILD(fd = socket(AF_UNIX, SOCK_STREAM, 0), OK(connect(fd, (void *)&address, sizeof address)), OK(write(fd, "ab", 2)), pause());
  int stream = OK(accept(listener, 0, 0));
  OK(getsockopt(stream, SOL_SOCKET, PEERPIDFD, &fd, &size)), EQUAL(pid_of(fd), child), EQUAL(fcntl(fd, F_GETFD), FD_CLOEXEC);
  struct { struct cmsghdr header; int fd; } control;
  struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1}, 1, &control, sizeof control};
  OK(recvmsg(stream, &message, 0)), EQUAL(control.header.cmsg_type, PIDFD_MESSAGE), EQUAL(pid_of(control.fd), child);
  message.msg_controllen = sizeof control.header, OK(recvmsg(stream, &message, 0)), CHECK(message.msg_flags & MSG_CTRUNC);
  OK(syscall(SYS_pidfd_send_signal, fd, SIGKILL, 0, 0)), EQUAL(reap(child), SIGKILL);
}

TEST(a_pidfd_leads_to_namespaces_and_those_translate_pids) {
  enum { GET_PID = _IO(0xff, 5), GET_UTS = _IO(0xff, 10), PID_FROM = _IOR(0xb7, 6, int), TGID_IN = _IOR(0xb7, 9, int) };
  struct stat ours, theirs;
  enter_user_namespace(CLONE_NEWPID);
  pid_t child = CHILD(pause());
  int fd = OK(syscall(SYS_pidfd_open, child, 0)), uts = ioctl(fd, GET_UTS, 0), pids = ioctl(fd, GET_PID, 0);
  if (uts < 0 && errno == ENOTTY) kill(child, SIGKILL), SKIP("this kernel's pidfds lead to no namespace");
  OK(fstat(uts, &theirs)), OK(stat("/proc/self/ns/uts", &ours)), EQUAL(theirs.st_ino, ours.st_ino), FAILS(ioctl(fd, GET_UTS, 1), EINVAL);
  EQUAL(ioctl(pids, PID_FROM, 1), child), EQUAL(ioctl(pids, TGID_IN, child), 1);
  FAILS(ioctl(pids, TGID_IN, getpid()), ESRCH), FAILS(ioctl(uts, PID_FROM, 1), EINVAL);
  kill(child, SIGKILL), reap(child), FAILS(ioctl(fd, GET_UTS, 0), ESRCH);
}

TEST(the_pidfds_of_one_process_have_one_inode) {
  struct statfs fs;
  struct stat first, second, other;
  pid_t child = CHILD();
  int fd = OK(syscall(SYS_pidfd_open, getpid(), 0));
  OK(fstat(syscall(SYS_pidfd_open, child, 0), &other)), reap(child), OK(fstatfs(fd, &fs));
  if (fs.f_type != 0x50494446) SKIP("this kernel has no pidfs");
  OK(fstat(fd, &first)), OK(fstat(syscall(SYS_pidfd_open, getpid(), THREAD), &second));
  CHECK(first.st_ino == second.st_ino && first.st_ino != other.st_ino);
}
