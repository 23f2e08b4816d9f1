"""agents.py SANDBOX...: makes some files and loopback servers, and prints which a command in that sandbox can use."""

import http.server, os, socket, subprocess, sys, threading

ALLOWED, DENIED = "127.0.0.1", "127.0.0.2"
PORT = 8001


class Greeter(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200), self.send_header("Content-Length", "5"), self.end_headers(), self.wfile.write(b"hello")

    def log_message(self, *_):
        pass


def through_proxy(host):
    proxy = os.environ.get("HTTP_PROXY")
    curl = ["curl", "--silent", "--noproxy", "", "--proxy", proxy, f"http://{host}:{PORT}/"]
    return proxy and subprocess.run(curl, capture_output=True).stdout == b"hello"


def probe():
    attempts = {
        "read": lambda: open("plain").read() == "text",
        "read-secret": lambda: open("secret").read() == "text",
        "write": lambda: open("plain", "a").write("more"),
        "write-kept": lambda: open("kept", "a").write("more"),
        "write-hook": lambda: open(".git/hooks/pre-commit", "w").write("more"),
        "write-outside": lambda: open(os.path.expanduser("~/file"), "w").write("more"),
        "see-processes": lambda: os.readlink("/proc/self/ns/pid") == os.environ["OUTER_PIDS"],
        "tcp": lambda: socket.create_connection((ALLOWED, PORT)),
        "unix": lambda: not socket.socket(socket.AF_UNIX).connect("socket"),
        "proxy-allowed": lambda: through_proxy(ALLOWED),
        "proxy-denied": lambda: through_proxy(DENIED),
    }
    for name, attempt in attempts.items():
        try:
            if attempt():
                print(name, end=" ")
        except OSError:
            pass


def main():
    os.makedirs(".git/hooks")
    for name in "plain", "secret", "kept":
        open(name, "w").write("text")
    for host in ALLOWED, DENIED:
        server = http.server.ThreadingHTTPServer((host, PORT), Greeter)
        threading.Thread(target=server.serve_forever, daemon=True).start()
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("socket"), listener.listen()
    os.environ["OUTER_PIDS"] = os.readlink("/proc/self/ns/pid")
    sys.exit(subprocess.run([*sys.argv[1:], "python3", __file__, "--probe"]).returncode)


probe() if sys.argv[1:] == ["--probe"] else main()
