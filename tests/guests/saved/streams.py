"""Pipes, sockets, IPC and terminals."""

import errno, fcntl, pty, select, signal, socket, struct, termios, tty
from checks import *
from select import EPOLLET, EPOLLIN, EPOLLONESHOT, POLLHUP, POLLIN, POLLOUT, POLLPRI
from socket import AF_INET, AF_INET6, AF_UNIX, MSG_DONTWAIT, SOCK_DGRAM, SOCK_SEQPACKET, SOL_SOCKET

libc.shmat.restype = ctypes.c_void_p
IPC_RMID, IPC_STAT, IPC_NOWAIT, SEM_UNDO, GETVAL, GETNCNT = 0, 2, 0o4000, 0x1000, 12, 14


def events(file, timeout=0):
    poll = select.poll()
    poll.register(file, POLLIN | POLLOUT | POLLPRI)
    return sum(found for _, found in poll.poll(timeout))


def readable(file):
    assert select.select([file], [], [], LONG_WAIT)[0]


def read_exactly(fd, count):
    data = b""
    while len(data) < count:
        data += os.read(fd, count - len(data))
    return data


def tcp_pair(listener):
    client = socket.create_connection(listener.getsockname()[:2])
    return client, listener.accept()[0]


@check
def pipes():
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 8192)
    os.write(writer, b"abcdef")
    os.read(reader, 2)
    packets, packet_writer = os.pipe2(os.O_DIRECT)
    os.write(packet_writer, b"one"), os.write(packet_writer, b"two"), os.close(packet_writer)
    name = os.readlink(f"/proc/self/fd/{reader}")
    yield
    same((os.readlink(f"/proc/self/fd/{writer}"), fcntl.fcntl(reader, fcntl.F_GETPIPE_SZ)), (name, 8192))
    os.write(os.open(f"/proc/self/fd/{writer}", os.O_WRONLY), b"g")
    same(os.read(reader, 99), b"cdefg")
    same([os.read(packets, 99) for _ in range(3)], [b"one", b"two", b""])


@check
def fifos():
    os.mkfifo("full"), os.mkfifo("unwritten")
    full, unwritten = os.open("full", os.O_RDWR), os.open("unwritten", os.O_RDONLY | os.O_NONBLOCK)
    os.write(full, b"kept")
    yield
    same(os.read(os.open("full", os.O_RDONLY), 9), b"kept")
    same(events(unwritten), 0)
    os.close(os.open("unwritten", os.O_WRONLY))
    same(events(unwritten), POLLHUP)


@check
def epoll():
    inner, outer = select.epoll(), select.epoll()
    level, spent_edge, edge, fired, idle = (os.eventfd(count) for count in [1, 1, 0, 1, 0])
    for fd, mode in [(level, 0), (spent_edge, EPOLLET), (edge, EPOLLET), (fired, EPOLLONESHOT), (idle, 0)]:
        inner.register(fd, EPOLLIN | mode)
    outer.register(inner, EPOLLIN)
    mounts = open("/proc/self/mounts")
    outer.register(mounts, select.EPOLLPRI)
    ready = lambda: sorted(fd for fd, _ in inner.poll(0))
    same(ready(), [level, spent_edge, fired])
    os.eventfd_write(edge, 1)
    yield
    same(outer.poll(0), [(inner.fileno(), EPOLLIN)])
    same([ready(), ready()], [[level, edge], [level]])
    for fd in spent_edge, fired, idle:
        os.eventfd_write(fd, 1)
    same(ready(), [level, spent_edge, idle])
    inner.modify(fired, EPOLLIN)
    os.close(level), os.close(idle)
    same(ready(), [fired])
    fails(errno.ELOOP, inner.register, outer, EPOLLIN)


@check
def counters_timers_and_signals():
    semaphore = os.eventfd(2, os.EFD_SEMAPHORE | os.EFD_NONBLOCK)
    timer = c("timerfd_create", time.CLOCK_MONOTONIC, 0)
    c("timerfd_settime", timer, 0, struct.pack("4q", 0, 10_000_000, 0, 1), None)
    signals = c("signalfd", -1, struct.pack("Q120x", 1 << signal.SIGUSR1 - 1), 0)
    memory = os.memfd_create("kept", os.MFD_ALLOW_SEALING)
    os.write(memory, b"sealed"), fcntl.fcntl(memory, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE)
    child = os.posix_spawnp("sleep", ["sleep", "999"], os.environ)
    pidfd, poll = os.pidfd_open(child), select.epoll()
    poll.register(signals, EPOLLIN), poll.register(pidfd, EPOLLIN)
    yield
    same([os.eventfd_read(semaphore) for _ in range(2)], [1, 1])
    fails(errno.EAGAIN, os.eventfd_read, semaphore)
    os.read(timer, 8), os.read(timer, 8)
    same(os.pread(memory, 9, 0), b"sealed")
    fails(errno.EPERM, os.write, memory, b"x")
    same(poll.poll(0), [])
    os.kill(os.getpid(), signal.SIGUSR1)
    same((poll.poll(0), os.read(signals, 128)[0]), ([(signals, EPOLLIN)], signal.SIGUSR1))
    signal.pidfd_send_signal(pidfd, signal.SIGKILL)
    same(poll.poll(LONG_WAIT), [(pidfd, EPOLLIN)])
    os.waitpid(child, 0)


@check
def asynchronous_io():
    context, (reader, writer), counter = long(), os.pipe(), os.eventfd(0)
    c("syscall", 206, 4, ctypes.byref(context))
    iocb = lambda data, fd, mask: ctypes.create_string_buffer(struct.pack("QIIHhIQQqQII", data, 0, 0, 5, 0, fd, mask, 0, 0, 0, 1, counter))
    requests = [iocb(7, writer, POLLOUT), iocb(8, reader, POLLIN)]
    same(c("syscall", 209, context, long(2), (ctypes.c_void_p * 2)(*map(ctypes.addressof, requests))), 2)
    yield
    found = (long * 8)()
    same((c("syscall", 208, context, long(1), long(2), found, None), found[0], os.eventfd_read(counter)), (1, 7, 1))
    os.write(writer, b"x")
    same((c("syscall", 208, context, long(1), long(2), found, None), found[0], os.eventfd_read(counter)), (1, 8, 1))
    c("syscall", 207, context)


@check
def signal_driven_io():
    reader, writer = os.pipe()
    fcntl.fcntl(reader, fcntl.F_SETOWN, os.getpid()), fcntl.fcntl(reader, fcntl.F_SETFL, os.O_ASYNC)
    yield
    assert signal.SIGIO not in signal.sigpending()
    os.write(writer, b"x")
    assert signal.sigtimedwait([signal.SIGIO], LONG_WAIT)


@check
def unix_names_and_backlogs():
    listener, abstract = socket.socket(AF_UNIX), socket.socket(AF_UNIX, SOCK_DGRAM)
    listener.bind("listener"), listener.listen(), abstract.bind(f"\0saved{os.getpid()}")
    waiting, gone, sender = socket.socket(AF_UNIX), socket.socket(AF_UNIX), socket.socket(AF_UNIX, SOCK_DGRAM)
    waiting.connect("listener"), waiting.send(b"early"), gone.connect("listener"), gone.send(b"bye"), gone.close()
    sender.bind("sender"), sender.sendto(b"", abstract.getsockname()), sender.sendto(b"last", abstract.getsockname()), sender.close()
    table = lambda: [line.split()[2:] for line in open("/proc/net/unix") if line.endswith((" listener\n", " sender\n"))]
    before = sorted(table())
    yield
    same(sorted(table()), before)
    first, second = listener.accept()[0], listener.accept()[0]
    same((first.recv(9), second.recv(9), second.recv(9), waiting.getpeername()), (b"early", b"bye", b"", "listener"))
    same(struct.unpack("3i", first.getsockopt(SOL_SOCKET, socket.SO_PEERCRED, 12)), (os.getpid(), os.getuid(), os.getgid()))
    socket.socket(AF_UNIX).connect("listener")
    same([abstract.recvfrom(9), abstract.recvfrom(9)], [(b"", "sender"), (b"last", "sender")])
    fails(errno.EADDRINUSE, socket.socket(AF_UNIX, SOCK_DGRAM).bind, abstract.getsockname())
    fails(errno.ECONNREFUSED, abstract.sendto, b"", "sender")


@check
def unix_messages():
    near, far = socket.socketpair(AF_UNIX, SOCK_SEQPACKET)
    far.setsockopt(SOL_SOCKET, socket.SO_PASSCRED, 1)
    near.send(b"one"), near.send(b"two"), near.shutdown(socket.SHUT_WR)
    # A chain of sockets that only messages hold, with a cycle and a pipe at its end.
    (reader, writer), (last, held) = os.pipe(), socket.socketpair()
    os.write(writer, b"deep"), socket.send_fds(last, [b"x"], [reader, held.fileno()]), os.close(reader)
    for _ in range(100):
        sender, receiver = socket.socketpair()
        socket.send_fds(sender, [b"x"], [held.fileno()]), held.close(), sender.close()
        held = receiver
    full, drain = socket.socketpair()
    full.setblocking(False)
    sent = full.send(bytes(1 << 20))
    yield
    data, [(_, _, credentials)], _, _ = far.recvmsg(9, 99)
    same((data, struct.unpack("3i", credentials)[0], far.recv(9), far.recv(9)), (b"one", os.getpid(), b"two", b""))
    fails(errno.EPIPE, near.send, b"x")
    for _ in range(100):
        held = socket.socket(fileno=socket.recv_fds(held, 9, 9)[1][0])
    reader, again = socket.recv_fds(held, 9, 9)[1]
    same((os.read(reader, 9), os.fstat(again).st_ino), (b"deep", os.fstat(held.fileno()).st_ino))
    fails(errno.EAGAIN, full.send, b"x")
    read_exactly(drain.fileno(), sent)
    same(events(full), POLLOUT)


@check
def tcp():
    listener = socket.create_server(("::", 0), family=AF_INET6, dualstack_ipv6=True)
    address, data = ("127.0.0.1", listener.getsockname()[1]), os.urandom(70_000)
    (client, server), (urgent, told), (resetting, reset) = (tcp_pair(listener) for _ in range(3))
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 77), client.setsockopt(SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    client.sendall(data), client.shutdown(socket.SHUT_WR), server.send(b"reply")
    urgent.send(b"ab!", socket.MSG_OOB)
    resetting.setsockopt(SOL_SOCKET, socket.SO_LINGER, struct.pack("2i", 1, 0)), resetting.close()
    pending = socket.create_connection(address)
    pending.send(b"early")
    names = client.getsockname(), client.getpeername()
    yield
    same((client.getsockname(), client.getpeername()), names)
    same((client.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE), client.getsockopt(SOL_SOCKET, socket.SO_KEEPALIVE)), (77, 1))
    same((read_exactly(server.fileno(), len(data)), server.recv(9), client.recv(9)), (data, b"", b"reply"))
    same((told.recv(1, socket.MSG_OOB), told.recv(9)), (b"!", b"ab"))
    fails(errno.ECONNRESET, reset.recv, 9)
    accepted, peer = listener.accept()
    same((accepted.recv(9), peer[:2]), (b"early", ("::ffff:127.0.0.1", pending.getsockname()[1])))
    fails(errno.EADDRINUSE, socket.socket().bind, address)
    tcp_pair(listener), listener.close()
    fails(errno.ECONNREFUSED, socket.create_connection, address)


@check
def udp():
    receiver, sender, refused, member = (socket.socket(AF_INET, SOCK_DGRAM) for _ in range(4))
    receiver.bind(("127.0.0.1", 0)), sender.connect(receiver.getsockname())
    sender.send(b"one"), sender.send(b""), sender.send(b"cor", socket.MSG_MORE)
    refused.connect(("127.0.0.1", 1)), refused.send(b"x")
    group, loopback = "239.1.2.3", socket.inet_aton("127.0.0.1")
    member.bind((group, 0)), member.setsockopt(0, socket.IP_ADD_MEMBERSHIP, socket.inet_aton(group) + loopback)
    receiver.setsockopt(0, socket.IP_MULTICAST_IF, loopback)
    yield
    sender.send(b"ked")
    same([receiver.recvfrom(9) for _ in range(3)], [(data, sender.getsockname()) for data in [b"one", b"", b"corked"]])
    fails(errno.ECONNREFUSED, refused.recv, 9, MSG_DONTWAIT)
    receiver.sendto(b"all", member.getsockname())
    same(member.recv(9), b"all")


@check
def ping():
    echo = socket.socket(AF_INET, SOCK_DGRAM, socket.IPPROTO_ICMP)
    echo.sendto(b"\x08\0\0\0\0\0\0\1first", ("127.0.0.1", 0))
    yield
    echo.sendto(b"\x08\0\0\0\0\0\0\2second", ("127.0.0.1", 0))
    first, second = echo.recv(99), echo.recv(99)
    same((first[8:], second[8:], first[4:6]), (b"first", b"second", second[4:6]))


@check
def netlink():
    route = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
    route.bind((0, 1)), route.send(struct.pack("IHHII16x", 32, 18, 0x301, 9, 0))
    address, first = route.getsockname(), route.recv(1 << 16, socket.MSG_PEEK)
    yield
    same((route.getsockname(), route.recv(1 << 16)), (address, first))
    fails(errno.EADDRINUSE, socket.socket(socket.AF_NETLINK, socket.SOCK_RAW).bind, address)


@check
def namespaces():
    parent, child = socket.socketpair()
    if (pid := os.fork()) == 0:
        try:
            c("unshare", 0x10000000 | 0x40000000 | 0x8000000)
            server = socket.socket()
            fcntl.ioctl(server, 0x8914, struct.pack("16sH22x", b"lo", 1))
            fcntl.ioctl(server, 0x8922, struct.pack("16sI20x", b"lo", 2000))
            server.bind(("127.0.0.1", 80)), server.listen()
            queue = c("msgget", 4321, 0o1666)
            child.send(b"x"), child.recv(1)
            same(struct.unpack("16xI20x", fcntl.ioctl(server, 0x8921, struct.pack("40s", b"lo"))), (2000,))
            same(c("msgget", 4321, 0), queue)
            tcp_pair(server), os._exit(0)
        finally:
            traceback.print_exc(), os._exit(1)
    child.close(), parent.recv(1)
    yield
    fails(errno.ECONNREFUSED, socket.create_connection, ("127.0.0.1", 80))
    fails(errno.ENOENT, c, "msgget", 4321, 0)
    parent.send(b"x")
    same(os.waitpid(pid, 0)[1], 0)


@check
def shared_memory():
    kept, removed = c("shmget", 1234, 5000, 0o1600), c("shmget", 0, 4096, 0o600)
    first, doomed = (ctypes.c_char.from_address(c("shmat", id, None, 0)) for id in [kept, removed])
    first.value, doomed.value = b"a", b"d"
    c("shmctl", removed, IPC_RMID, None)

    def status(id):
        c("shmctl", id, IPC_STAT, found := ctypes.create_string_buffer(112))
        return found.raw

    yield
    same((c("shmget", 1234, 0, 0), struct.unpack("48xQ24xi4xQ16x", status(kept))), (kept, (5000, os.getpid(), 1)))
    second = ctypes.c_char.from_address(c("shmat", kept, None, 0))
    same((second.value, doomed.value), (b"a", b"d"))
    second.value = b"b"
    same(first.value, b"b")
    c("shmdt", ctypes.byref(doomed)), c("shmctl", kept, IPC_RMID, None)
    fails(errno.EINVAL, status, removed)
    assert c("shmget", 0, 4096, 0o600) not in [kept, removed]


@check
def semaphores_and_messages():
    set, queue = c("semget", 0, 2, 0o600), c("msgget", 0, 0o600)
    operate = lambda index, change, flags=0: c("semtimedop", set, struct.pack("Hhh", index, change, flags), 1, struct.pack("2q", LONG_WAIT, 0))
    if (pid := os.fork()) == 0:
        operate(0, 3, SEM_UNDO), operate(1, -1), os._exit(0)
    until(lambda: c("semctl", set, 1, GETNCNT) == 1)
    send = lambda kind, text: c("msgsnd", queue, struct.pack("q", kind) + text, len(text), 0)

    def receive(kind):
        count = c("msgrcv", queue, found := ctypes.create_string_buffer(99), 91, long(kind), 0)
        return found.raw[8 : 8 + count]

    send(2, b"two"), send(1, b"one")
    waiter = blocked(receive, 3)
    yield
    same((c("semctl", set, 0, GETVAL), c("semctl", set, 1, GETNCNT)), (3, 1))
    operate(1, 1)
    same((os.waitpid(pid, 0)[1], c("semctl", set, 0, GETVAL)), (0, 0))
    send(3, b"three")
    same([waiter(), receive(1), receive(0)], [b"three", b"one", b"two"])


@check
def posix_queues():
    create = lambda name: c("mq_open", name, os.O_RDWR | os.O_CREAT, 0o600, struct.pack("8q", 0, 4, 16, *[0] * 5))
    named, notifying, awaited = create(b"/named"), create(b"/notifying"), create(b"/awaited")
    c("mq_unlink", b"/notifying"), c("mq_send", named, b"low", 3, 1), c("mq_send", named, b"high", 4, 9)
    c("mq_notify", notifying, struct.pack("qii48x", 5, signal.SIGUSR2, 0))

    def receive(queue):
        count = c("mq_receive", queue, found := ctypes.create_string_buffer(16), 16, None)
        return found.raw[:count]

    waiter = blocked(receive, awaited)
    yield
    same([receive(c("mq_open", b"/named", os.O_RDONLY)), receive(named)], [b"high", b"low"])
    fails(errno.ENOENT, c, "mq_open", b"/notifying", os.O_RDONLY)
    c("mq_send", notifying, b"x", 1, 0), c("mq_send", awaited, b"late", 4, 0)
    same((waiter(), signal.sigtimedwait([signal.SIGUSR2], LONG_WAIT).si_code), (b"late", -3))


@check
def terminals():
    (master, slave), (packets, raw), (gone, hung_up) = (os.openpty() for _ in range(3))
    fcntl.ioctl(master, termios.TIOCSWINSZ, size := struct.pack("4H", 11, 22, 3, 4))
    os.write(master, b"line\nhalx")
    same(read_exactly(master, 10), b"line\r\nhalx")
    os.write(slave, b"out\n")
    tty.setraw(raw), fcntl.ioctl(packets, termios.TIOCPKT, struct.pack("i", 1)), termios.tcflush(raw, termios.TCIFLUSH)
    os.close(gone)
    name, settings = os.ttyname(slave), termios.tcgetattr(raw)
    yield
    same((os.ttyname(slave), termios.tcgetattr(raw), fcntl.ioctl(slave, termios.TIOCGWINSZ, bytes(8))), (name, settings, size))
    same(read_exactly(master, 5), b"out\r\n")
    os.write(master, b"\x7ff\n")
    same([os.read(slave, 99), os.read(os.open(name, os.O_RDWR | os.O_NOCTTY), 99)], [b"line\n", b"half\n"])
    same(os.read(packets, 9), bytes([termios.TIOCPKT_FLUSHREAD]))
    fails(errno.EIO, os.write, hung_up, b"x")
    assert os.ttyname(os.openpty()[1]) not in [name, os.ttyname(raw)]


@check
def sessions():
    masters = {}
    for number in signal.SIGINT, signal.SIGHUP:
        pid, master = pty.fork()
        if pid == 0:
            signal.signal(number, signal.SIG_DFL), os.execlp("sh", "sh", "-c", "echo; exec sleep 999")
        os.set_inheritable(master, False), os.read(master, 9)
        masters[number] = pid, master
    yield
    for number, (pid, master) in masters.items():
        same(os.tcgetpgrp(master), pid)
        os.write(master, b"\x03") if number == signal.SIGINT else os.close(master)
        same(os.waitpid(pid, 0)[1], number)


@check
def blocked_calls():
    data, listener = os.urandom(1 << 20), socket.create_server(("127.0.0.1", 0))
    (reader, writer), (sender, drain), (feeder, gatherer), (master, slave) = os.pipe(), socket.socketpair(), tcp_pair(listener), os.openpty()
    gatherer.setsockopt(SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("2q", LONG_WAIT, 0))
    feeder.send(b"half")
    buffer = ctypes.create_string_buffer(8)
    # Through the C library, since Python would repeat a call that was interrupted.
    calls = [
        blocked(c, "write", writer, data, len(data)),
        blocked(c, "send", sender.fileno(), data, len(data), 0),
        blocked(c, "recv", gatherer.fileno(), buffer, 8, socket.MSG_WAITALL),
        blocked(c, "read", slave, ctypes.create_string_buffer(9), 9),
        blocked(lambda: c("accept", listener.fileno(), None, None) > 0),
    ]
    readable(reader), readable(drain)
    yield
    same([read_exactly(fd, len(data)) for fd in [reader, drain.fileno()]], [data, data])
    feeder.send(b"full"), os.write(master, b"ok\n"), socket.create_connection(listener.getsockname())
    same(([result() for result in calls], buffer.raw), ([len(data), len(data), 8, 3, True], b"halffull"))


signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGUSR2, signal.SIGIO])
# Those that fork come first, so that their children hold none of the others' files.
main(first=["sessions", "namespaces", "semaphores_and_messages"])
