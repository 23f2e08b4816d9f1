"""shared_socket.py server|client DIRECTORY: two containers talk through a Unix socket in a directory of both."""

import errno
import fcntl
import os
import select
import socket
import struct
import sys
import termios
import threading

os.chdir(sys.argv[2])


def peer(stream):
    return struct.unpack("iII", stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))


def connect(path):
    stream = socket.socket(socket.AF_UNIX)
    stream.connect(path)
    return stream


def failure(action):
    try:
        action()
    except OSError as error:
        return errno.errorcode[error.errno]
    return "succeeded"


def bind(path):
    bound = socket.socket(socket.AF_UNIX)
    bound.bind(path)
    return bound


def echo(stream):
    with stream:
        stream.sendall(b"%d %d %d" % peer(stream))
        while data := stream.recv(1 << 16):
            stream.sendall(data)


def server():
    os.umask(0)
    _idle, closed, listener = bind("idle"), bind("closed"), bind("new")
    closed.close()
    listener.listen(1)
    os.rename("new", "echo")
    poller = select.epoll()
    poller.register(listener, select.EPOLLIN)
    print("ready", flush=True)
    while poller.poll():
        threading.Thread(target=echo, args=[listener.accept()[0]]).start()


def client():
    print(*(failure(lambda name=name: connect(name)) for name in ("idle", "closed", ".")))
    print(failure(lambda: bind("echo")), oct(os.stat("echo").st_mode))
    stream = connect("echo")
    peeked = stream.recv(2, socket.MSG_PEEK)
    (waiting,) = struct.unpack("i", fcntl.ioctl(stream, termios.FIONREAD, bytes(4)))
    greeting = stream.recv(waiting, socket.MSG_WAITALL)
    print(*peer(stream), "sees", greeting.decode(), greeting.startswith(peeked))
    print(failure(lambda: stream.connect("echo")), failure(lambda: stream.recv(1, socket.MSG_DONTWAIT)))

    sent = os.urandom(3 << 20)
    threading.Thread(target=lambda: (stream.sendall(sent), stream.shutdown(socket.SHUT_WR))).start()
    print(stream.makefile("rb").read() == sent, failure(lambda: stream.send(b"late")))
    # More than the backlog holds.
    print({connect("echo").recv(1) for _ in range(2)} == {it.recv(1) for it in [connect("echo") for _ in range(20)]})


{"server": server, "client": client}[sys.argv[1]]()
