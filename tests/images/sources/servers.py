"""servers.py tokens|proxy PORT: a token server for docker-registry, or a proxy that tunnels every name to loopback."""

import base64
import http.server
import json
import select
import socket
import ssl
import subprocess
import sys
import time
import urllib.parse


def encode(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=")


class Tokens(http.server.BaseHTTPRequestHandler):
    """user:secret may do anything, and anyone may pull `public`."""

    def do_GET(self):
        is_user = self.headers["Authorization"] == "Basic " + base64.b64encode(b"user:secret").decode()
        access = []
        for scope in urllib.parse.parse_qs(urllib.parse.urlsplit(self.path).query).get("scope", []):
            kind, name, actions = scope.split(":")
            granted = actions.split(",") if is_user else ["pull"] if name == "public" else []
            access.append({"type": kind, "name": name, "actions": granted})
        with open("server.crt") as file:
            header = {"alg": "RS256", "x5c": [base64.b64encode(ssl.PEM_cert_to_DER_cert(file.read())).decode()]}
        claims = {"iss": "i", "aud": "s", "exp": int(time.time()) + 300, "access": access}
        signed = b".".join(encode(json.dumps(part).encode()) for part in (header, claims))
        signature = subprocess.check_output(["openssl", "dgst", "-sha256", "-sign", "server.key"], input=signed)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"token": (signed + b"." + encode(signature)).decode()}).encode())


class Proxy(http.server.BaseHTTPRequestHandler):
    def do_CONNECT(self):
        with socket.create_connection(("127.0.0.1", int(self.path.split(":")[1]))) as server:
            self.send_response(200)
            self.end_headers()
            other = {server: self.connection, self.connection: server}
            while True:
                for source in select.select(list(other), [], [])[0]:
                    data = source.recv(65536)
                    if not data:
                        return
                    other[source].sendall(data)


handler = {"tokens": Tokens, "proxy": Proxy}[sys.argv[1]]
http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), handler).serve_forever()
