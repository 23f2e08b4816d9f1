#!/usr/bin/env python3
"""Measures two replicas of `cloison serve` on loopback, with docker-registry: what a hop, a pause and a resume cost.

Needs an image with a shell, head and sleep, in an archive of `docker save`. Run it in a network namespace of its own.
"""
import argparse
import http.client
import json
import os
import secrets
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

REGISTRY = "127.0.0.1:5000"
KEY = f"e2b_{secrets.token_hex(32)}"
PAUSED = 200


def run(*words: str | Path, env: dict[str, str] | None = None) -> str:
    return subprocess.run(words, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, env=env).stdout


@contextmanager
def running(words: list[str], log: Path, port: int, env: dict[str, str] | None = None) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("a") as output, subprocess.Popen(words, stdout=output, stderr=output, env=env) as process:
        try:
            while True:
                assert process.poll() is None, log.read_text()
                with socket.socket() as attempt:
                    if attempt.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield process
        finally:
            process.kill()


class Replica:
    def __init__(self, stack: ExitStack, cloison: Path, scratch: Path, number: int, most: int) -> None:
        self.env = {"PATH": os.environ["PATH"], "XDG_DATA_HOME": f"{scratch}/data{number}"}
        self.cloison = [str(cloison), "--root", f"{scratch}/state{number}"]
        flags = [f"--listen=127.0.0.1:{8000 + number}", f"--peer-listen=127.0.0.1:{9000 + number}", "--peer=127.0.0.1:9000",
                 "--peer=127.0.0.1:9001", f"--key-file={scratch}/key", f"--peer-key-file={scratch}/peer-key",
                 f"--registry={REGISTRY}/shared", f"--template={REGISTRY}/image", f"--max-sandboxes={most}"]
        run(*self.cloison, "image", "pull", "--quiet", f"{REGISTRY}/image", env=self.env)
        stack.callback(self.delete_all)
        self.process = stack.enter_context(running([*self.cloison, "serve", *flags], scratch / "serve.log", 8000 + number, self.env))
        self.connection = http.client.HTTPConnection("127.0.0.1", 8000 + number)
        self.call("GET", "/health")

    def delete_all(self) -> None:
        for name in run(*self.cloison, "list", "--quiet").split():
            run(*self.cloison, "delete", "--force", name)

    def call(self, method: str, path: str, **body: object) -> Any:
        self.connection.request(method, path, json.dumps(body).encode() if body else None, {"X-API-Key": KEY})
        reply = self.connection.getresponse()
        text = reply.read()
        assert reply.status < 300, text
        return json.loads(text or "null")

    def create(self) -> str:
        return f"/sandboxes/{self.call('POST', '/sandboxes', timeout=3600)['sandboxID']}"

    def heap(self) -> int:
        """In KiB."""
        return int(Path(f"/proc/{self.process.pid}/status").read_text().split("RssAnon:")[1].split()[0])


def measure(scratch: Path, first: Replica, second: Replica) -> None:
    def requests() -> int:
        return (scratch / "registry.log").read_text().count('HTTP/1.1"')

    def stored() -> int:
        return sum(path.stat().st_size for path in (scratch / "registry").rglob("data") if path.is_file())

    def cost(work: Callable[[], object]) -> tuple[float, int, int]:
        before, size, start = requests(), stored(), time.perf_counter()
        work()
        return (time.perf_counter() - start) * 1000, requests() - before, stored() - size

    def report(name: str, costs: list[tuple[float, int, int]]) -> None:
        milliseconds, count, size = (statistics.median(column) for column in zip(*costs))
        print(f"{name:58}{milliseconds:9.2f} ms {count:4.0f} requests to the registry {size / 1024:9.0f} KiB stored", flush=True)

    sandbox = first.create()
    for name, replica in [("a request to the owner", first), ("a request to another replica", second)]:
        report(name, [cost(lambda: replica.call("GET", sandbox)) for _ in range(300)])
    first.call("DELETE", sandbox)
    for megabytes in [0, 64]:
        costs: dict[str, list[tuple[float, int, int]]] = {}
        for _ in range(3):
            sandbox = first.create()
            script = f"head -c {megabytes << 20} /dev/urandom >/tmp/data; sleep 1000 >/dev/null 2>&1 &"
            run(*first.cloison, "exec", Path(sandbox).name, "sh", "-c", script)
            costs.setdefault("a pause", []).append(cost(lambda: first.call("POST", f"{sandbox}/pause")))
            costs.setdefault("a resume on the same replica", []).append(cost(lambda: first.call("POST", f"{sandbox}/connect")))
            first.call("POST", f"{sandbox}/pause")
            # The first replica is full now.
            filler = first.create()
            costs.setdefault("a resume on another", []).append(cost(lambda: first.call("POST", f"{sandbox}/connect")))
            for it in [sandbox, filler]:
                first.call("DELETE", it)
        for name, found in costs.items():
            report(f"{name}, with {megabytes} MiB of random data", found)
    heap = first.heap()
    for _ in range(PAUSED):
        first.call("POST", f"{first.create()}/pause")
    print(f"the server's heap for each of {PAUSED} paused sandboxes: {(first.heap() - heap) / PAUSED:.1f} KiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cloison", type=Path)
    parser.add_argument("archive", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name, ExitStack() as stack:
        scratch = Path(name)
        os.umask(0o077)
        (scratch / "key").write_text(KEY)
        (scratch / "peer-key").write_text(secrets.token_hex(32))
        storage = {"filesystem": {"rootdirectory": f"{scratch}/registry"}, "delete": {"enabled": True}}
        (scratch / "registry.yaml").write_text(json.dumps({"version": 0.1, "storage": storage, "http": {"addr": REGISTRY}}))
        stack.enter_context(running(["docker-registry", "serve", f"{scratch}/registry.yaml"], scratch / "registry.log", 5000))
        env = {"XDG_DATA_HOME": f"{scratch}/data0"}
        image = run(arguments.cloison, "image", "pull", f"docker-archive:{arguments.archive}", env=env).strip()
        run(arguments.cloison, "image", "push", "--quiet", image, f"{REGISTRY}/image", env=env)
        measure(scratch, *(Replica(stack, arguments.cloison, scratch, number, most=1) for number in range(2)))


if __name__ == "__main__":
    main()
