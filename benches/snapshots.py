#!/usr/bin/env python3
"""Times snapshots of a Python process and a Node server, beside runsc's checkpoint and restore. Prints medians.

Needs root, and runsc.
"""
import argparse
import ctypes
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bundle import make_rootfs, write_bundle

# Each line of input is a number of MiB to write anew. The answer comes from Node, on a connection that stays open.
GUEST = """
import os, socket, subprocess, sys
held = bytearray(os.urandom(1 << 20) * int(sys.argv[1]))
server = "require('net').createServer(peer => peer.pipe(peer)).listen(8000, '127.0.0.1', () => console.log())"
node = subprocess.Popen(["node", "-e", server], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
node.stdout.readline()
peer = socket.create_connection(("127.0.0.1", 8000))
for line in sys.stdin:
    size = int(line) << 20
    held[:size:4096] = os.urandom(size // 4096)
    peer.send(b"answer")
    print(peer.recv(6).decode(), flush=True)
node.kill()
"""
CLONES = 100
LIBC, SYS_KCMP, KCMP_VM = ctypes.CDLL(None), 312, 1
Words = list[str | Path]
Guest = subprocess.Popen[bytes]


def call(*words: str | Path) -> None:
    subprocess.run(words, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)


def milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1000


def ask(guest: Guest, mebibytes: int = 0) -> None:
    assert guest.stdin and guest.stdout
    guest.stdin.write(b"%d\n" % mebibytes)
    assert guest.stdout.readline() == b"answer\n"


@contextmanager
def answering(words: Words) -> Iterator[Guest]:
    """The guest has given its first answer. It ends with its input."""
    with subprocess.Popen(words, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as guest:
        ask(guest)
        yield guest


def first_answer(words: Words) -> float:
    with ExitStack() as stack:
        return milliseconds(lambda: stack.enter_context(answering(words)))


def plain_write(path: Path, size: int) -> float:
    chunk = os.urandom(1 << 20)

    def write() -> None:
        with path.open("wb", buffering=0) as file:
            for offset in range(0, size, len(chunk)):
                file.write(chunk[:size - offset])
            os.fsync(file.fileno())

    took = milliseconds(write)
    path.unlink()
    os.sync()
    return took


def stored_bytes(folder: Path) -> int:
    return int(subprocess.check_output(["du", "-s", "--block-size=1", folder]).split()[0])


def family(pid: int) -> list[int]:
    children = [child for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()]
    return [pid, *(member for child in children for member in family(int(child)))]


def memory(pid: int) -> float:
    """The PSS and page tables of a process and its descendants, in MiB."""
    # A guest's threads are host processes that share an address space, and each reports all of it.
    spaces: list[int] = []
    for member in family(pid):
        if all(LIBC.syscall(SYS_KCMP, member, other, KCMP_VM, 0, 0) for other in spaces):
            spaces.append(member)
    text = "".join(Path(f"/proc/{it}/{name}").read_text() for it in spaces for name in ("smaps_rollup", "status"))
    return sum(int(line.split()[1]) for line in text.splitlines() if line.startswith(("Pss:", "VmPTE:"))) / 1024


def measure(cloison: Path, rootfs: Path, folder: Path, held: int, runs: int) -> None:
    figures: dict[str, list[float]] = {}

    def record(name: str, figure: float) -> None:
        figures.setdefault(name, []).append(figure)

    command = ["python3", "-c", GUEST, str(held)]
    do: Words = [cloison, "do", "--no-workspace", "--rootfs", rootfs]
    runsc: Words = ["runsc", "--network=none", f"--root={folder}/runsc"]
    (bundle := folder / f"bundle-{held}").mkdir()
    write_bundle(bundle, rootfs, command)
    for _ in range(runs):
        with answering([*do, "--name", "bench-base", *command]) as guest:
            # On a virtual machine the first large write can take three times as long as the next, whichever program makes it.
            plain_write(folder / "plain", held << 20)
            record("save, ms", milliseconds(lambda: call(cloison, "snapshot", "save", "bench-base", "first")))
            size = stored_bytes(folder / "data")
            record("its size, MiB", size / 2**20)
            record("a plain write and fsync of as much, ms", plain_write(folder / "plain", size))
            ask(guest, 1)
            record("a second save, 1 MiB later, ms",
                   milliseconds(lambda: call(cloison, "snapshot", "save", "bench-base", "second")))
            record("what it adds, MiB", (stored_bytes(folder / "data") - size) / 2**20)
        for _ in range(10):
            record("cloison do true, ms", milliseconds(lambda: call(cloison, "do", "true")))
            record("do --from, to the first answer, ms", first_answer([*do, "--from", "first"]))
        if held == 100 and "memory of each clone, MiB" not in figures:
            with ExitStack() as stack:
                clones = [stack.enter_context(answering([*do, "--from", "first"]))]
                one = memory(clones[0].pid)
                clones += [stack.enter_context(answering([*do, "--from", "first"])) for _ in range(CLONES - 1)]
                record("memory of each clone, MiB", (sum(memory(it.pid) for it in clones) - one) / (CLONES - 1))
                for clone in clones:
                    ask(clone)
        call(cloison, "snapshot", "remove", "first", "second")

        (image := folder / "image").mkdir()
        with answering([*runsc, "run", "--bundle", bundle, "base"]):
            record("runsc checkpoint, ms",
                   milliseconds(lambda: call(*runsc, "checkpoint", f"--image-path={folder}/image", "base")))
        # This release of runsc restores only into a container that has been created.
        restore = '"$@" create --bundle "$0" clone && exec "$@" restore --bundle "$0" --image-path "$0/../image" clone'
        record("runsc restore, to the first answer, ms", first_answer(["sh", "-c", restore, bundle, *runsc]))
        call(*runsc, "delete", "--force", "clone")
        shutil.rmtree(image)
        os.sync()
    print(f"With {held} MiB held")
    for name, values in figures.items():
        print(f"  {name:44}{statistics.median(values):10.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cloison", type=Path)
    parser.add_argument("--runs", type=int, default=5)
    arguments, rootfs = parser.parse_args(), make_rootfs()
    cloison = arguments.cloison.resolve()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        os.environ["XDG_DATA_HOME"] = f"{name}/data"
        (workspace := Path(name, "workspace")).mkdir()
        os.chdir(workspace)
        for held in (100, 1024):
            measure(cloison, rootfs, Path(name), held, arguments.runs)


if __name__ == "__main__":
    main()
