"""The outside world of the network tests: a name server, HTTP, TLS and echo. It logs what reaches it."""

import http.server, os, socket, socketserver, ssl, struct, sys, threading

PUBLIC = "192.0.2.10"
NAMES = {"inside.test": "10.1.1.1", "loop.test": "127.0.0.1"}


def log(text):
    with open("../seen", "a") as file:
        print(text, file=file)


class Names(socketserver.BaseRequestHandler):
    def handle(self):
        query, sock = self.request
        labels, end = [], 12
        while length := query[end]:
            labels.append(query[end + 1 : end + 1 + length].decode())
            end += 1 + length
        name, is_ipv4 = ".".join(labels), query[end + 2] == 1
        log(f"lookup {name}")
        answer = struct.pack(">HHHIH", 0xC00C, 1, 1, 60, 4) + socket.inet_aton(NAMES.get(name, PUBLIC))
        header = query[:2] + struct.pack(">5H", 0x8180, 1, is_ipv4, 0, 0)
        sock.sendto(header + query[12 : end + 5] + answer * is_ipv4, self.client_address)


class Files(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_request(self, *_):
        log(f"request {self.headers['Host']}")

    def log_error(self, *_):
        pass


class StreamEcho(socketserver.BaseRequestHandler):
    def handle(self):
        while data := self.request.recv(65536):
            self.request.sendall(data)


class Deaf(socketserver.BaseRequestHandler):
    def handle(self):
        threading.Event().wait()


class Reset(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.recv(1, socket.MSG_PEEK)
        self.request.close()


class Ending(socketserver.BaseRequestHandler):
    def handle(self):
        name = self.request.recv(99).decode()
        self.request.sendall(b"ab")
        try:
            self.request.recv(1)
            log(f"{name} ended")
        except ConnectionResetError:
            log(f"{name} reset")


class DatagramEcho(socketserver.BaseRequestHandler):
    def handle(self):
        self.request[1].sendto(self.request[0], self.client_address)


# Each HTTP server would look its own name up, before the name server runs.
socket.getfqdn = str
secure = http.server.ThreadingHTTPServer((PUBLIC, 443), Files)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("certificate.pem", "../key.pem")
secure.socket = context.wrap_socket(secure.socket, server_side=True)
servers = [
    secure,
    socketserver.UDPServer(("192.0.2.53", 53), Names),
    socketserver.UDPServer((PUBLIC, 7), DatagramEcho),
    *(socketserver.ThreadingTCPServer((address, 7), StreamEcho) for address in [PUBLIC, NAMES["inside.test"]]),
    socketserver.ThreadingTCPServer((PUBLIC, 8), Deaf),
    socketserver.ThreadingTCPServer((PUBLIC, 10), Reset),
    socketserver.ThreadingTCPServer((PUBLIC, 11), Ending),
    *(http.server.ThreadingHTTPServer((address, 80), Files) for address in [PUBLIC, *NAMES.values()]),
]
if os.fork():
    sys.exit()
for server in servers:
    threading.Thread(target=server.serve_forever).start()
threading.Event().wait()
