"""A proxy that wants a login: HTTP on port 3128, the same over TLS on 3129, and SOCKS5 on 1080. It logs each request.

It knows every name, and as Squid does by default, it makes no tunnel to port 80.
"""

import base64, os, socket, socketserver, ssl, sys, threading

USER, PASSWORD = b"me", b"pr@xy-password-0123"


def log(*words):
    with open("../proxied", "a") as file:
        print(*words, file=file)


def pump(source, sink):
    while data := source.recv(65536):
        sink.sendall(data)


class Proxy(socketserver.BaseRequestHandler):
    def join(self, port):
        server = socket.create_connection(("192.0.2.10", port))
        threading.Thread(target=lambda: (pump(self.request, server), server.shutdown(socket.SHUT_RDWR))).start()
        pump(server, self.request)


class Http(Proxy):
    def handle(self):
        stream = self.request.makefile("rb")
        while head := b"".join(iter(lambda: stream.readline() or b"\r\n", b"\r\n")):
            method, target = head.decode().split()[:2]
            log(method, target)
            status, login = b"200 OK", base64.b64encode(USER + b":" + PASSWORD)
            if b"Proxy-Authorization: Basic " + login not in head:
                status = b"407 Login"
            elif method == "CONNECT" and target.endswith(":80"):
                status = b"403 No"
            elif method == "CONNECT":
                self.request.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
                return self.join(int(target.split(":")[-1]))
            body = b"proxied " + login + b"\n"
            self.request.sendall(b"HTTP/1.1 %s\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body))


class Socks(Proxy):
    def handle(self):
        read = self.request.makefile("rb").read
        sized = lambda: read(read(1)[0])
        assert read(1) == b"\5" and 2 in sized()
        self.request.sendall(b"\5\2")
        assert (read(1), sized(), sized()) == (b"\1", USER, PASSWORD)
        self.request.sendall(b"\1\0")
        assert read(4) == b"\5\1\0\3"
        name, port = sized().decode(), int.from_bytes(read(2), "big")
        log("SOCKS", f"{name}:{port}")
        self.request.sendall(b"\5\0\0\1" + bytes(6))
        self.join(port)


servers = [socketserver.ThreadingTCPServer(("10.1.1.1", port), kind) for port, kind in [(3128, Http), (3129, Http), (1080, Socks)]]
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("../api.pem", "../key.pem")
servers[1].socket = context.wrap_socket(servers[1].socket, server_side=True)
if os.fork():
    sys.exit()
for server in servers:
    threading.Thread(target=server.serve_forever).start()
threading.Event().wait()
