#!/usr/bin/env python3
"""Rewrites tools/startup.txt: the functions of a release build that run when a sandbox starts and ends.

Needs root, and `nm`. Each function gets a breakpoint, which is removed when it is hit.
"""
import argparse
import ctypes
import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

from bundle import make_rootfs, write_bundle

LIBC = ctypes.CDLL(None)
LIBC.ptrace.restype = ctypes.c_long
TRACEME, PEEKUSER, POKEUSER, CONT, DETACH, SETOPTIONS = 0, 3, 6, 7, 17, 0x4200
# PTRACE_O_TRACEFORK, TRACEVFORK, TRACECLONE and TRACEEXEC
OPTIONS, EVENT_EXEC, RIP, WALL, INT3 = 0x1e, 4, 128, 0x40000000, b"\xcc"


def ptrace(request: int, pid: int, address: int = 0, data: int = 0) -> int:
    return int(LIBC.ptrace(*map(ctypes.c_long, (request, pid, address, data))))


def functions(binary: Path) -> dict[int, str]:
    """By address. A name ends before any number that changes from build to build."""
    symbols = (line.split() for line in subprocess.check_output(["nm", "--defined-only", binary], text=True).splitlines())
    return {int(address, 16): re.sub(r"(?<=17h[0-9a-f]{16}E).*|\.\d+$", "", name)
            for address, kind, name in symbols if kind in "tT"}


def trace(words: list[str | Path], names: dict[int, str]) -> set[str]:
    if (first := os.fork()) == 0:
        ptrace(TRACEME, 0)
        os.execv(words[0], tuple(words))
    os.waitpid(first, 0)
    ptrace(SETOPTIONS, first, 0, OPTIONS)
    base = int(Path(f"/proc/{first}/maps").read_text().split("-")[0], 16)
    with open(f"/proc/{first}/mem", "r+b", buffering=0) as memory:
        original = {base + offset: os.pread(memory.fileno(), 1, base + offset) for offset in names}
        for address in original:
            os.pwrite(memory.fileno(), INT3, address)
    ptrace(CONT, first)
    hit: set[str] = set()
    while True:
        try:
            pid, status = os.waitpid(-1, WALL)
        except ChildProcessError:
            return hit
        if not os.WIFSTOPPED(status):
            assert pid != first or status == 0, f"{words} failed"
            continue
        number, address = os.WSTOPSIG(status), ptrace(PEEKUSER, pid, RIP) - 1
        if status >> 16 == EVENT_EXEC:
            ptrace(DETACH, pid)
            continue
        if status >> 8 == signal.SIGTRAP and address in original:
            hit.add(names[address - base])
            with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
                os.pwrite(memory.fileno(), original[address], address)
            ptrace(POKEUSER, pid, RIP, address)
        ptrace(CONT, pid, 0, 0 if number in (signal.SIGTRAP, signal.SIGSTOP) else number)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cloison", type=Path)
    cloison, rootfs = parser.parse_args().cloison.resolve(), make_rootfs()
    names, listing = functions(cloison), Path(__file__).resolve().parent.parent / "tools/startup.txt"
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.chdir(folder)
        command = ["sh", "-c", "sleep 2 | cat"]
        write_bundle(Path(folder), rootfs, command)
        verbs = [["do", *command], ["run", "foreground"], ["run", "--detach", "detached"], ["delete", "detached"]]
        hit = set[str]().union(*(trace([cloison, "--root", f"{folder}/state", *verb], names) for verb in verbs))
    listing.write_text("".join(f"{name}\n" for name in sorted(hit)))


if __name__ == "__main__":
    main()
