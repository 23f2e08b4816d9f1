#include "check.h"
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <arpa/inet.h>
#include <sys/socket.h>
#include <sys/un.h>

TEST(a_client_that_is_never_accepted_is_reset) {
  struct sockaddr_un name = {AF_UNIX, "socket"};
  int server = OK(socket(AF_UNIX, SOCK_STREAM, 0)), client = OK(socket(AF_UNIX, SOCK_STREAM, 0));
  OK(bind(server, &name, sizeof name)), OK(listen(server, 1)), OK(connect(client, &name, sizeof name));
  close(server);
  FAILS(read(client, &name, 1), ECONNRESET);
  EQUAL(read(client, &name, 1), 0);
}

TEST(a_descriptor_travels_with_a_message) {
  struct { struct cmsghdr header; int fd; } control = {{CMSG_LEN(4), SOL_SOCKET, SCM_RIGHTS}, file_with("file", "abc")};
  struct msghdr message = {.msg_iov = &(struct iovec){(char[1]){0}, 1}, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
  int pair[2];
  OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair)), OK(sendmsg(pair[0], &message, 0)), close(control.fd);
  OK(recvmsg(pair[1], &message, MSG_CMSG_CLOEXEC));
  CHECK(lseek(control.fd, 0, SEEK_CUR) == 3 && fcntl(control.fd, F_GETFD) == FD_CLOEXEC);
}

static int bound(int type, struct sockaddr_in *address) {
  int fd = OK(socket(AF_INET, type, 0));
  *address = (struct sockaddr_in){AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
  OK(bind(fd, address, sizeof *address)), OK(getsockname(fd, address, &(socklen_t){sizeof *address}));
  return fd;
}

TEST(tcp_refuses_connects_and_half_closes) {
  struct sockaddr_in address;
  int server = bound(SOCK_STREAM, &address), client = OK(socket(AF_INET, SOCK_STREAM, 0));
  FAILS(bind(client, &address, sizeof address), EADDRINUSE);
  FAILS(connect(OK(socket(AF_INET, SOCK_STREAM, 0)), &address, sizeof address), ECONNREFUSED);
  OK(listen(server, 1)), OK(connect(client, &address, sizeof address)), OK(shutdown(client, SHUT_WR));
  int accepted = OK(accept(server, 0, 0));
  EQUAL(events_of(accepted, -1), POLLIN | POLLRDHUP);
  OK(write(accepted, "reply", 5));
  expect_read(client, "reply");
}

TEST(a_datagram_is_cut_to_its_buffer) {
  struct sockaddr_in address;
  char two[2];
  int fd = bound(SOCK_DGRAM, &address);
  OK(sendto(fd, "hello", 5, 0, &address, sizeof address));
  EQUAL(recv(fd, two, 2, MSG_PEEK | MSG_TRUNC), 5);
  EQUAL(recv(fd, two, 2, 0), 2);
  FAILS(recv(fd, two, 2, MSG_DONTWAIT), EAGAIN);
}

TEST(a_group_reaches_each_socket_while_it_has_a_member) {
  struct sockaddr_in address = {AF_INET};
  struct ip_mreq request = {{inet_addr("239.1.2.3")}, {htonl(INADDR_LOOPBACK)}};
  int sender = OK(socket(AF_INET, SOCK_DGRAM, 0)), members[2];
  for (int i = 0; i < 2; i++) {
    members[i] = OK(socket(AF_INET, SOCK_DGRAM, 0));
    OK(setsockopt(members[i], SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
    OK(bind(members[i], &address, sizeof address)), OK(getsockname(members[i], &address, &(socklen_t){sizeof address}));
    OK(setsockopt(members[i], IPPROTO_IP, IP_ADD_MEMBERSHIP, &request, sizeof request));
  }
  FAILS(setsockopt(members[0], IPPROTO_IP, IP_ADD_MEMBERSHIP, &request, sizeof request), EADDRINUSE);
  address.sin_addr = request.imr_multiaddr;
  OK(setsockopt(sender, IPPROTO_IP, IP_MULTICAST_IF, &request.imr_interface, sizeof request.imr_interface));
  OK(sendto(sender, "all", 3, 0, &address, sizeof address));
  expect_read(members[0], "all"), expect_read(members[1], "all");
  close(members[1]), OK(setsockopt(members[0], IPPROTO_IP, IP_DROP_MEMBERSHIP, &request, sizeof request));
  FAILS(setsockopt(members[0], IPPROTO_IP, IP_DROP_MEMBERSHIP, &request, sizeof request), EADDRNOTAVAIL);
  OK(sendto(sender, "none", 4, 0, &address, sizeof address));
  address.sin_addr = request.imr_interface;
  OK(sendto(sender, "one", 3, 0, &address, sizeof address));
  expect_read(members[0], "one");
}

TEST(sys_describes_the_loopback) {
  CHECK(!strcmp(text_of("/sys/class/net/lo/address"), "00:00:00:00:00:00\n"));
  CHECK(!strcmp(text_of("/sys/class/net/lo/flags"), "0x9\n") && !strcmp(text_of("/sys/class/net/lo/type"), "772\n"));
  FAILS(access("/sys/class/net/absent", F_OK), ENOENT);
}

TEST(the_segment_size_that_is_read_can_be_set) {
  struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  int listener = OK(socket(AF_INET, SOCK_STREAM, 0)), client = OK(socket(AF_INET, SOCK_STREAM, 0)), segment;
  OK(bind(listener, (void *)&address, size)), OK(listen(listener, 1)), OK(getsockname(listener, (void *)&address, &size));
  OK(connect(client, (void *)&address, size));
  OK(getsockopt(client, IPPROTO_TCP, TCP_MAXSEG, &segment, &(socklen_t){sizeof segment}));
  OK(setsockopt(client, IPPROTO_TCP, TCP_MAXSEG, &segment, sizeof segment));
}

TEST(each_option_that_is_read_can_be_set_back) {
  static const int options[][2] = {
      {SOL_SOCKET, SO_BINDTODEVICE}, {SOL_SOCKET, SO_LINGER},       {SOL_SOCKET, SO_RCVTIMEO},       {SOL_SOCKET, SO_RCVLOWAT},
      {SOL_SOCKET, SO_PRIORITY},     {IPPROTO_IP, IP_OPTIONS},      {IPPROTO_IP, IP_TOS},            {IPPROTO_IP, IP_TTL},
      {IPPROTO_TCP, TCP_KEEPCNT},    {IPPROTO_TCP, TCP_CONGESTION}, {IPPROTO_TCP, TCP_LINGER2},      {IPPROTO_TCP, TCP_SYNCNT},
      {IPPROTO_TCP, TCP_KEEPIDLE},   {IPPROTO_TCP, TCP_FASTOPEN},   {IPPROTO_TCP, TCP_WINDOW_CLAMP}, {IPPROTO_TCP, TCP_NOTSENT_LOWAT}};
  int fd = OK(socket(AF_INET, SOCK_STREAM, 0));
  for (size_t i = 0; i < sizeof options / sizeof *options; i++) {
    char value[64];
    socklen_t size = sizeof value;
    OK(getsockopt(fd, options[i][0], options[i][1], value, &size));
    OK(setsockopt(fd, options[i][0], options[i][1], value, size));
  }
}

TEST(a_message_is_split_into_datagrams_of_the_segment_size) {
  enum { UDP_SEGMENT = 103 };
  struct sockaddr_in address;
  int receiver = bound(SOCK_DGRAM, &address), sender = OK(socket(AF_INET, SOCK_DGRAM, 0));
  char text[8];
  OK(setsockopt(sender, IPPROTO_UDP, UDP_SEGMENT, &(int){3}, sizeof(int)));
  EQUAL(sendto(sender, "abcde", 5, 0, (void *)&address, sizeof address), 5);
  EQUAL(recv(receiver, text, sizeof text, 0), 3);
  EQUAL(recv(receiver, text, sizeof text, 0), 2);
}

TEST(a_datagram_tells_where_it_was_sent) {
  struct sockaddr_in address;
  struct { struct cmsghdr header; struct sockaddr_in to; } control;
  struct msghdr message = {.msg_control = &control, .msg_controllen = sizeof control};
  int fd = bound(SOCK_DGRAM, &address);
  OK(setsockopt(fd, IPPROTO_IP, IP_RECVORIGDSTADDR, &(int){1}, sizeof(int)));
  OK(sendto(fd, "", 0, 0, (void *)&address, sizeof address)), OK(recvmsg(fd, &message, 0));
  CHECK(control.header.cmsg_type == IP_ORIGDSTADDR && control.to.sin_port == address.sin_port);
}

TEST(what_is_sent_with_more_to_come_arrives_with_the_rest_or_in_time) {
  struct sockaddr_in address;
  int listener = bound(SOCK_STREAM, &address), client = OK(socket(AF_INET, SOCK_STREAM, 0));
  OK(listen(listener, 1)), OK(connect(client, (void *)&address, sizeof address));
  int server = OK(accept(listener, NULL, NULL));
  char text[8];
  OK(send(client, "ab", 2, MSG_MORE)), OK(send(client, "c", 1, 0));
  EQUAL(recv(server, text, 3, MSG_WAITALL), 3);
  OK(send(client, "de", 2, MSG_MORE));
  EQUAL(recv(server, text, sizeof text, 0), 2);
  OK(send(client, "f", 1, MSG_MORE)), close(client);
  EQUAL(recv(server, text, sizeof text, 0), 1);
}
