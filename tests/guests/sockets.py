"""Loopback TCP and UDP at their edges. It passes on Linux too, in a network namespace of its own."""

import errno, fcntl, os, select, struct, tempfile, termios, unittest
from socket import *

POLLED = select.POLLIN | select.POLLOUT | select.POLLPRI | select.POLLRDHUP


def events(sock, wanted=POLLED, timeout=0):
    poller = select.poll()
    poller.register(sock, wanted)
    return sum(found for _, found in poller.poll(timeout))


def wait_for(sock, wanted):
    return events(sock, wanted, None)


class Case(unittest.TestCase):
    def fails(self, number, call, *arguments):
        with self.assertRaises(OSError) as caught:
            call(*arguments)
        self.assertEqual(errno.errorcode[caught.exception.errno], errno.errorcode[number])

    def socket(self, family=AF_INET, kind=SOCK_STREAM, at=None):
        sock = self.enterContext(socket(family, kind))
        if at:
            sock.bind(at)
        return sock

    def listener(self, backlog=5):
        sock = self.socket(at=("127.0.0.1", 0))
        sock.listen(backlog)
        return sock

    def pair(self):
        listener, client = self.listener(), self.socket()
        client.connect(listener.getsockname())
        return client, self.enterContext(listener.accept()[0])


class Tcp(Case):
    def test_connecting_without_waiting(self):
        listener, client, refused = self.listener(), self.socket(), self.socket()
        for sock, address in (client, listener.getsockname()), (refused, ("127.0.0.1", 9)):
            sock.setblocking(False)
            self.assertEqual(sock.connect_ex(address), errno.EINPROGRESS)
            wait_for(sock, select.POLLOUT)
        self.assertEqual([client.connect_ex(listener.getsockname()) for _ in "12"], [0, errno.EISCONN])
        self.assertEqual([refused.getsockopt(SOL_SOCKET, SO_ERROR) for _ in "12"], [errno.ECONNREFUSED, 0])
        self.assertEqual(refused.connect_ex(("127.0.0.1", 9)), errno.ECONNABORTED)

    def test_a_full_backlog_holds_clients_back(self):
        listener, first, second = self.listener(0), self.socket(), self.socket()
        first.connect(listener.getsockname())
        second.setblocking(False)
        outcomes = [second.connect_ex(listener.getsockname()) for _ in "12"]
        self.assertEqual((outcomes, events(second)), ([errno.EINPROGRESS, errno.EALREADY], 0))
        listener.accept()[0].close()
        self.assertEqual(wait_for(second, select.POLLOUT), select.POLLOUT)
        listener.close()
        self.fails(errno.ECONNRESET, lambda: (wait_for(second, select.POLLIN), second.recv(1)))

    def test_half_close(self):
        client, server = self.pair()
        client.sendall(b"last")
        client.shutdown(SHUT_WR)
        self.assertEqual((server.recv(9, MSG_PEEK), server.recv(9, MSG_WAITALL)), (b"last", b"last"))
        self.assertEqual(events(server), select.POLLIN | select.POLLOUT | select.POLLRDHUP)
        server.sendall(b"reply")
        self.assertEqual(client.recv(9), b"reply")
        self.fails(errno.EPIPE, client.send, b"x")

    def test_resets(self):
        for is_lingering in False, True:
            client, server = self.pair()
            if is_lingering:
                server.setsockopt(SOL_SOCKET, SO_LINGER, struct.pack("ii", 1, 0))
            else:
                client.sendall(b"unread")
                wait_for(server, select.POLLIN)
            server.close()
            self.fails(errno.ECONNRESET, client.recv, 1)
            self.assertEqual(client.recv(1), b"")
            self.fails(errno.ENOTCONN, client.getpeername)
        client, server = self.pair()
        server.close()
        self.assertEqual((client.recv(1), client.send(b"x")), (b"", 1))
        wait_for(client, select.POLLERR)
        self.fails(errno.EPIPE, client.send, b"x")

    def test_urgent_data(self):
        client, server = self.pair()
        client.send(b"ab!", MSG_OOB)
        client.send(b"cd")
        wait_for(server, select.POLLPRI)
        self.assertEqual([server.recv(1, MSG_OOB), server.recv(9), server.recv(9)], [b"!", b"ab", b"cd"])
        self.fails(errno.EINVAL, server.recv, 1, MSG_OOB)

    def test_edges_come_with_data_and_with_room(self):
        (client, server), poller = self.pair(), self.enterContext(select.epoll())
        poller.register(server, select.EPOLLIN | select.EPOLLET)
        for _ in "12":
            client.send(b"x")
            self.assertEqual((len(poller.poll()), poller.poll(0)), (1, []))
        poller.unregister(server)
        client.setblocking(False)
        sent = 2
        with self.assertRaises(BlockingIOError):
            while True:
                sent += client.send(bytes(100_000))
        poller.register(client, select.EPOLLOUT | select.EPOLLET)
        self.assertEqual(len(server.recv(sent, MSG_WAITALL)), sent)
        self.assertEqual(poller.poll(), [(client.fileno(), select.EPOLLOUT)])

    def test_sendfile(self):
        (client, server), file = self.pair(), self.enterContext(tempfile.TemporaryFile())
        os.write(file.fileno(), b"0123456789")
        self.assertEqual(os.sendfile(client.fileno(), file.fileno(), 3, 4), 4)
        wait_for(server, select.POLLIN)
        self.assertEqual((fcntl.ioctl(server, termios.FIONREAD, bytes(4))[0], server.recv(9)), (4, b"3456"))

    def test_sharing_a_port(self):
        for option, outcome in (SO_REUSEADDR, errno.EADDRINUSE), (SO_REUSEPORT, None):
            first, second = self.socket(), self.socket()
            for sock in first, second:
                sock.setsockopt(SOL_SOCKET, option, 1)
                sock.bind(("127.0.0.1", first.getsockname()[1]))
            first.listen()
            self.fails(outcome, second.listen) if outcome else second.listen()
            self.fails(errno.EADDRINUSE, self.socket().bind, ("", first.getsockname()[1]))
        self.fails(errno.EADDRNOTAVAIL, self.socket().bind, ("192.0.2.77", 0))

    def test_both_families_on_one_socket(self):
        dual, only = self.socket(AF_INET6, at=("::", 0)), self.socket(AF_INET6)
        only.setsockopt(IPPROTO_IPV6, IPV6_V6ONLY, 1)
        for sock in dual, only:
            sock.listen()
        self.socket().connect(("127.0.0.9", dual.getsockname()[1]))
        server, peer = dual.accept()
        self.assertEqual((self.enterContext(server).getsockname()[0], peer[0]), ("::ffff:127.0.0.9", "::ffff:127.0.0.1"))
        self.fails(errno.ECONNREFUSED, self.socket().connect, ("127.0.0.1", only.getsockname()[1]))


class Udp(Case):
    def test_boundaries_and_sizes(self):
        sender, receiver = self.socket(kind=SOCK_DGRAM), self.socket(kind=SOCK_DGRAM, at=("127.0.0.1", 0))
        self.fails(errno.EDESTADDRREQ, sender.send, b"x")
        sender.connect(receiver.getsockname())
        self.fails(errno.EMSGSIZE, sender.send, bytes(65_508))
        for data, flags in (b"long one", 0), (b"", 0), (b"two ", MSG_MORE), (b"parts", 0):
            sender.send(data, flags)
        self.assertEqual(receiver.recvmsg(4), (b"long", [], MSG_TRUNC, sender.getsockname()))
        self.assertEqual([receiver.recv(99), receiver.recv(99)], [b"", b"two parts"])

    def test_only_a_connected_socket_hears_of_a_closed_port(self):
        sock = self.socket(AF_INET6, SOCK_DGRAM)
        sock.sendto(b"x", ("::1", 9))
        self.assertEqual(sock.getsockopt(SOL_SOCKET, SO_ERROR), 0)
        sock.connect(("::1", 9))
        sock.send(b"x")
        self.fails(errno.ECONNREFUSED, sock.recv, 1)


unittest.main(warnings="ignore")
