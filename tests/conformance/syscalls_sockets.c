#include "syscalls.h"
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/un.h>

#define SOCKET_ERRORS(...) do { int fd = CLOSED; ERROR(EBADF, __VA_ARGS__), fd = plain(O_RDONLY), ERROR(ENOTSOCK, __VA_ARGS__); } while (0)
#define MESSAGE(bytes, size) (struct msghdr){.msg_iov = &(struct iovec){bytes, size}, .msg_iovlen = 1}

// `bound` sets it.
static struct sockaddr_in address, found;
static socklen_t size = sizeof address;
static int pair[2];

static int inet(int type) { return OK(socket(AF_INET, type, 0)); }
static int bound(int type) {
  int fd = inet(type);
  address = (struct sockaddr_in){AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
  return OK(bind(fd, (void *)&address, size)), OK(getsockname(fd, (void *)&address, &size)), fd;
}
static int listening(int flags) {
  int fd = bound(SOCK_STREAM | flags);
  return OK(listen(fd, 9)), fd;
}
static int connected(void) {
  int fd = inet(SOCK_STREAM);
  return OK(connect(fd, (void *)&address, size)), fd;
}
static void make_pair(int type) { OK(socketpair(AF_UNIX, type, 0, pair)); }
static int option(int fd, int level, int name) {
  int value;
  return OK(getsockopt(fd, level, name, &value, &(socklen_t){sizeof value})), value;
}

SYSCALL(socket) {
  int fd = CALL(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  CHECK(closes_on_exec(fd) && fcntl(fd, F_GETFL) & O_NONBLOCK && option(fd, SOL_SOCKET, SO_PROTOCOL) == IPPROTO_UDP);
  ERROR(EAFNOSUPPORT, 999, SOCK_STREAM, 0), ERROR(EINVAL, AF_INET, SOCK_STREAM | BAD_FLAG, 0), ERROR(EPROTONOSUPPORT, AF_INET, SOCK_STREAM, IPPROTO_UDP);
  ERROR(ESOCKTNOSUPPORT, AF_UNIX, SOCK_RDM, 0), ERROR(EPERM, AF_INET, SOCK_RAW, IPPROTO_ICMP), use_up_descriptors(), ERROR(EMFILE, AF_UNIX, SOCK_STREAM, 0);
}
SYSCALL(socketpair) {
  CALL(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair), OK(write(pair[0], "a", 1)), OK(write(pair[0], "b", 1)), expect_read(pair[1], "a"), CHECK(closes_on_exec(pair[1]));
  ERROR(EOPNOTSUPP, AF_INET, SOCK_STREAM, 0, pair), ERROR(EAFNOSUPPORT, 999, SOCK_STREAM, 0, pair), ERROR(EFAULT, AF_UNIX, SOCK_STREAM, 0, BAD);
}
SYSCALL(bind) {
  int taken = bound(SOCK_STREAM), local = OK(socket(AF_UNIX, SOCK_STREAM, 0));
  struct sockaddr_un name = {AF_UNIX, "missing/name"};
  SOCKET_ERRORS(fd, &address, size);
  ERROR(EADDRINUSE, inet(SOCK_STREAM), &address, size), ERROR(EINVAL, taken, &address, size), ERROR(EINVAL, inet(SOCK_STREAM), &address, 4), ERROR(EFAULT, taken, BAD, size);
  CALL(inet(SOCK_DGRAM), &address, size), address.sin_addr.s_addr = htonl(0xc0000201), ERROR(EADDRNOTAVAIL, inet(SOCK_STREAM), &address, size);
  ERROR(ENOENT, local, &name, sizeof name), strcpy(name.sun_path, "plain"), ERROR(EADDRINUSE, local, &name, sizeof name);
  strcpy(name.sun_path, "name"), CALL(local, &name, sizeof name), CHECK(S_ISSOCK(status_of("name").st_mode));
}
SYSCALL(listen) {
  int listener = bound(SOCK_STREAM);
  CALL(listener, 1), CALL(listener, -1), CHECK(option(listener, SOL_SOCKET, SO_ACCEPTCONN));
  SOCKET_ERRORS(fd, 1);
  ERROR(EINVAL, connected(), 1), ERROR(EOPNOTSUPP, inet(SOCK_DGRAM), 1), ERROR(EINVAL, socket(AF_UNIX, SOCK_STREAM, 0), 1);
}
SYSCALL(connect) {
  int listener = listening(0), client = inet(SOCK_STREAM), local = OK(socket(AF_UNIX, SOCK_STREAM, 0));
  CALL(client, &address, size), OK(write(client, "hi", 2)), expect_read(OK(accept(listener, 0, 0)), "hi");
  SOCKET_ERRORS(fd, &address, size);
  ERROR(EISCONN, client, &address, size), ERROR(EINPROGRESS, inet(SOCK_STREAM | SOCK_NONBLOCK), &address, size), ERROR(EFAULT, client, BAD, size);
  bound(SOCK_STREAM), ERROR(ECONNREFUSED, inet(SOCK_STREAM), &address, size), address.sin_family = AF_INET6, ERROR(EAFNOSUPPORT, inet(SOCK_STREAM), &address, size);
  ERROR(ENOENT, local, &(struct sockaddr_un){AF_UNIX, "missing"}, 99), ERROR(ECONNREFUSED, local, &(struct sockaddr_un){AF_UNIX, "plain"}, 99);
}
static void accept_case(long number) {
  int listener = listening(0), client = connected(), server = CALL(listener, &found, &size, 0);
  OK(getsockname(client, (void *)&address, &size)), CHECK(!memcmp(&found, &address, size)), OK(write(server, "hi", 2)), expect_read(client, "hi");
  SOCKET_ERRORS(fd, NULL, NULL, 0);
  ERROR(EAGAIN, listening(SOCK_NONBLOCK), NULL, NULL, 0), ERROR(EINVAL, client, NULL, NULL, 0), ERROR(EOPNOTSUPP, inet(SOCK_DGRAM), NULL, NULL, 0);
  interrupt_waits(), ERROR(EINTR, listener, NULL, NULL, 0);
}
SYSCALL(accept) { accept_case(number); }
SYSCALL(accept4) {
  int listener = listening(0);
  connected(), ERROR(EINVAL, listener, NULL, NULL, 1), CHECK(closes_on_exec(CALL(listener, NULL, NULL, SOCK_CLOEXEC))), accept_case(number);
}
SYSCALL(shutdown) {
  make_pair(SOCK_STREAM), CALL(pair[0], SHUT_WR), expect_read(pair[1], ""), OK(write(pair[1], "hi", 2)), expect_read(pair[0], "hi");
  SOCKET_ERRORS(fd, SHUT_RD);
  ERROR(EINVAL, pair[0], 3), ERROR(ENOTCONN, inet(SOCK_STREAM), SHUT_RD);
}
static void name_case(long number, int named) {
  socklen_t room = 4;
  CALL(named, &found, &room), CHECK(room == size && found.sin_port == address.sin_port && !found.sin_addr.s_addr);
  SOCKET_ERRORS(fd, &found, &size);
  ERROR(EFAULT, named, BAD, &size), ERROR(EFAULT, named, &found, BAD), ERROR(EINVAL, named, &found, &(int){-1});
}
SYSCALL(getsockname) { name_case(number, listening(0)); }
SYSCALL(getpeername) { ERROR(ENOTCONN, listening(0), &found, &size), name_case(number, connected()); }
SYSCALL(getsockopt) {
  struct ucred peer;
  make_pair(SOCK_DGRAM), CALL(pair[0], SOL_SOCKET, SO_PEERCRED, &peer, &size), CHECK(size == sizeof peer && peer.pid == getpid() && peer.uid == geteuid());
  SOCKET_ERRORS(fd, SOL_SOCKET, SO_TYPE, buffer, &size);
  ERROR(ENOPROTOOPT, pair[0], SOL_SOCKET, 999, buffer, &size), ERROR(EFAULT, pair[0], SOL_SOCKET, SO_TYPE, BAD, &size), ERROR(EINVAL, pair[0], SOL_SOCKET, SO_TYPE, buffer, &(int){-1});
}
SYSCALL(setsockopt) {
  int stream = inet(SOCK_STREAM), value = 8192;
  CALL(stream, SOL_SOCKET, SO_RCVBUF, &value, 4), EQUAL(option(stream, SOL_SOCKET, SO_RCVBUF), 16384);
  CALL(stream, IPPROTO_TCP, TCP_NODELAY, &value, 4), EQUAL(option(stream, IPPROTO_TCP, TCP_NODELAY), 1);
  SOCKET_ERRORS(fd, SOL_SOCKET, SO_KEEPALIVE, &value, 4);
  ERROR(ENOPROTOOPT, stream, SOL_SOCKET, SO_TYPE, &value, 4), ERROR(EINVAL, stream, SOL_SOCKET, SO_KEEPALIVE, &value, 1), ERROR(EFAULT, stream, SOL_SOCKET, SO_KEEPALIVE, BAD, 4);
  ERROR(EDOM, stream, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, 1000000}, 16), ERROR(EPERM, stream, SOL_SOCKET, SO_RCVBUFFORCE, &value, 4);
}
SYSCALL(sendto) {
  int receiver = bound(SOCK_DGRAM), sender = inet(SOCK_DGRAM);
  ERROR(EDESTADDRREQ, sender, "x", 1L, 0, NULL, 0), GIVES(2, sender, "hi", 2L, 0, &address, size), expect_read(receiver, "hi");
  SOCKET_ERRORS(fd, "x", 1L, 0, NULL, 0);
  ERROR(EMSGSIZE, sender, new_pages(16), 65508L, 0, &address, size), ERROR(EOPNOTSUPP, sender, "x", 1L, MSG_OOB, &address, size), ERROR(EFAULT, sender, BAD, 1L, 0, &address, size);
  ERROR(EPIPE, inet(SOCK_STREAM), "x", 1L, MSG_NOSIGNAL, NULL, 0), ERROR(ENOTCONN, socket(AF_UNIX, SOCK_STREAM, 0), "x", 1L, 0, NULL, 0), make_pair(SOCK_STREAM);
  while (RAW(pair[0], buffer, sizeof buffer, MSG_DONTWAIT, NULL, 0) > 0) {}
  ERROR(EAGAIN, pair[0], buffer, sizeof buffer, MSG_DONTWAIT, NULL, 0);
}
SYSCALL(recvfrom) {
  int receiver = bound(SOCK_DGRAM);
  OK(sendto(receiver, "hello", 5, 0, (void *)&address, size)), GIVES(5, receiver, buffer, 1L, MSG_PEEK | MSG_TRUNC, NULL, NULL);
  GIVES(2, receiver, buffer, 2L, 0, &found, &size), CHECK(!strcmp(buffer, "he") && !memcmp(&found, &address, size));
  SOCKET_ERRORS(fd, buffer, 1L, 0, NULL, NULL);
  ERROR(EAGAIN, receiver, buffer, 1L, MSG_DONTWAIT, NULL, NULL), ERROR(ENOTCONN, inet(SOCK_STREAM), buffer, 1L, 0, NULL, NULL);
  interrupt_waits(), ERROR(EINTR, receiver, buffer, 1L, 0, NULL, NULL);
}
static struct rights { struct cmsghdr header; int fd; } rights;
static struct msghdr *with_rights(struct msghdr *message, int fd) {
  rights = (struct rights){{CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS}, fd};
  return message->msg_control = &rights, message->msg_controllen = sizeof rights, message;
}
SYSCALL(sendmsg) {
  make_pair(SOCK_DGRAM), GIVES(2, pair[0], with_rights(&MESSAGE("hi", 2), plain(O_RDONLY)), 0);
  OK(recvmsg(pair[1], with_rights(&MESSAGE(buffer, 9), -1), 0)), expect_read(rights.fd, "hello");
  SOCKET_ERRORS(fd, &MESSAGE("x", 1), 0);
  ERROR(EBADF, pair[0], with_rights(&MESSAGE("x", 1), CLOSED), 0), ERROR(EFAULT, pair[0], BAD, 0), ERROR(EMSGSIZE, pair[0], &(struct msghdr){.msg_iov = (void *)buffer, .msg_iovlen = 1025}, 0);
  struct msghdr *cut = with_rights(&MESSAGE("x", 1), 0);
  rights.header.cmsg_len = 1, ERROR(EINVAL, pair[0], cut, 0), close(pair[1]), ERROR(ECONNREFUSED, pair[0], &MESSAGE("x", 1), 0);
}
SYSCALL(recvmsg) {
  struct msghdr message = MESSAGE(buffer, 1);
  make_pair(SOCK_DGRAM);
  for (int i = 0; i < 2; i++) OK(sendmsg(pair[0], with_rights(&MESSAGE("hi", 2), plain(O_RDONLY)), 0));
  GIVES(1, pair[1], &message, 0), EQUAL(message.msg_flags, MSG_TRUNC | MSG_CTRUNC), CALL(pair[1], with_rights(&message, -1), MSG_CMSG_CLOEXEC), CHECK(closes_on_exec(rights.fd));
  SOCKET_ERRORS(fd, &message, 0);
  ERROR(EAGAIN, pair[1], &message, MSG_DONTWAIT), ERROR(EFAULT, pair[1], BAD, 0);
}
SYSCALL(sendmmsg) {
  struct mmsghdr all[] = {{MESSAGE("a", 1)}, {MESSAGE("bc", 2)}, {MESSAGE(BAD, 1)}};
  make_pair(SOCK_DGRAM), GIVES(2, pair[0], all, 3, 0), EQUAL(all[1].msg_len, 2), expect_read(pair[1], "a"), expect_read(pair[1], "bc"), ERROR(EFAULT, pair[0], all + 2, 1, 0);
  SOCKET_ERRORS(fd, all, 1, 0);
}
SYSCALL(recvmmsg) {
  struct mmsghdr all[] = {{MESSAGE(buffer, 9)}, {MESSAGE(buffer + 1, 9)}, {MESSAGE(buffer, 9)}};
  make_pair(SOCK_DGRAM), OK(write(pair[0], "a", 1)), OK(write(pair[0], "bc", 2)), GIVES(2, pair[1], all, 3, MSG_WAITFORONE, NULL), CHECK(all[1].msg_len == 2 && !strcmp(buffer, "abc"));
  SOCKET_ERRORS(fd, all, 1, 0, NULL);
  ERROR(EAGAIN, pair[1], all, 1, MSG_DONTWAIT, NULL), ERROR(EINVAL, pair[1], all, 1, 0, BAD_TIME);
}
