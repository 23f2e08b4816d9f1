"""The host of a secret in the tests: HTTPS on port 8443. It logs the requests that reach it, and can echo them."""

import gzip, http.server, os, socket, ssl, sys, time


class Api(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        key = self.headers.get("Authorization", "-")
        with open("../seen", "a") as file:
            print(self.headers["Host"], self.path, key, body, file=file)
        self.send_response(200)
        self.send_header("Echo", key)
        self.send_header("Transfer-Encoding", "chunked")
        if self.path == "/gzip":
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        if self.path == "/stream":
            self.chunk(b"first")
            while not os.path.exists("heard"):
                time.sleep(0.02)
        self.chunk(gzip.compress(key.encode()) if self.path == "/gzip" else f"{key}\n".encode())
        self.chunk(b"")

    do_POST = do_GET

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def log_message(self, *_):
        pass


socket.getfqdn = str
server = http.server.ThreadingHTTPServer(("192.0.2.10", 8443), Api)
server.handle_error = lambda *_: None
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("../api.pem", "../key.pem")
server.socket = context.wrap_socket(server.socket, server_side=True)
if os.fork():
    sys.exit()
server.serve_forever()
