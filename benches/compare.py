#!/usr/bin/env python3
"""Runs the same OCI bundles under runc, runsc and cloison in turn and prints medians and ratios.

A workload counts only when it exits 0 and prints what it prints under runc.
Needs root, gcc, runc, and runsc from bookworm-backports (bookworm's own has no systrap).
"""
import argparse
import ctypes
import glob
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from bundle import make_rootfs, run, write_bundle

Figure = float | None
HERE = Path(__file__).resolve().parent
PEERS = {"runc": "runc", "runsc": "runsc --network=none"}
PR_SET_CHILD_SUBREAPER = 36


def descendants(pid: int | str) -> Iterator[str]:
    for children in glob.glob(f"/proc/{pid}/task/*/children"):
        try:
            listed = Path(children).read_text()
        except OSError:  # the thread has ended
            continue
        for child in listed.split():
            yield child
            yield from descendants(child)


def idle_memory(runtime: list[str], rootfs: Path, count: int = 10) -> Figure:
    """MiB per sleeping sandbox: proportional set size plus page tables, over all its processes."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    names = ["bench-" + uuid.uuid4().hex[:8] for _ in range(count)]

    def start(*arguments: str) -> subprocess.Popen[bytes]:
        quiet = subprocess.DEVNULL
        return subprocess.Popen([*runtime, *arguments], stdin=quiet, stdout=quiet, stderr=quiet)

    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        write_bundle(Path(folder), rootfs, ["sleep", "60"])
        try:
            if any(start("run", "--detach", "--bundle", folder, n).wait() for n in names):
                return None
            time.sleep(1)
            kib = 0
            for pid in descendants(os.getpid()):
                for file, key in (("smaps_rollup", "Pss:"), ("status", "VmPTE:")):
                    try:
                        lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
                    except OSError:  # a zombie has no memory
                        continue
                    kib += sum(int(line.split()[1]) for line in lines if line.startswith(key))
            return kib / 1024 / count
        finally:
            deletes = [start("delete", "--force", n) for n in names]
            while any(d.poll() is None for d in deletes):
                for orphan in set(map(int, descendants(os.getpid()))) - {d.pid for d in deletes}:
                    try:
                        os.waitpid(orphan, os.WNOHANG)
                    except ChildProcessError:
                        pass
                time.sleep(0.02)


def measure(runtimes: dict[str, list[str]], rootfs: Path, workloads: Path, wanted: Callable[[str], bool],
            runs: int, without_net: bool) -> dict[str, dict[str, list[Figure]]]:
    """Returns {row: {runtime: [figures]}}; a None among the figures is a failure."""
    rows: dict[str, dict[str, list[Figure]]] = {}

    def note(row: str, name: str, figure: Figure) -> None:
        rows.setdefault(row, {}).setdefault(name, []).append(figure)

    jobs = {"start-ms": ["true"]} if wanted("start") else {}
    jobs |= {f"{w.stem}-ms": ["sh", "-ec", w.read_text()] for w in sorted(workloads.glob("*.sh"))
             if wanted(w.stem) and not (without_net and w.stem.startswith("net-"))}
    for row, args in jobs.items():
        print(f"running {row}", file=sys.stderr, flush=True)
        _, expected = run(runtimes["runc"], rootfs, args)
        for _ in range(runs * (4 if row == "start-ms" else 1)):
            for name, runtime in runtimes.items():
                seconds, output = run(runtime, rootfs, args)
                good = seconds is not None and output == expected
                if not good:
                    print(f"{row} under {name}: {output[-300:]}", file=sys.stderr)
                note(row, name, seconds * 1000 if seconds and good else None)
    if wanted("micro"):
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["gcc", "-O2", "-pthread", HERE / "micro.c", "-o", f"{folder}/micro"], check=True)
            for _ in range(runs):
                for name, runtime in runtimes.items():
                    _, output = run(runtime, rootfs, ["./micro"] + ["no-net"] * without_net, f"{folder}/micro")
                    for words in map(str.split, output.splitlines()):
                        if len(words) == 2 and words[1].replace(".", "").isdigit():
                            note(f"{words[0]}-ns", name, float(words[1]))
    if wanted("memory"):
        for name, runtime in runtimes.items():
            note("idle-MiB", name, idle_memory(runtime, rootfs))
    return rows


def summary(figures: list[Figure], combine: Callable[[list[float]], float]) -> Figure:
    known = [figure for figure in figures if figure is not None]
    return combine(known) if known and len(known) == len(figures) else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="start, micro, memory or a workload's name (default: all)")
    parser.add_argument("--cloison", metavar="COMMAND", help="the runtime under test, with any global flags")
    parser.add_argument("--peer", metavar="NAME=COMMAND", action="append", default=[], help="add or replace a peer")
    parser.add_argument("--workloads", type=Path, default=HERE / "workloads", metavar="DIR")
    parser.add_argument("--held-out", action="store_true", help="run only the workloads that nothing is tuned on")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--without-net", action="store_true", help="leave out what needs TCP")
    parser.add_argument("--without-runsc", action="store_true", help="compare with runc alone, which is far quicker")
    parser.add_argument("--json", metavar="FILE", help="also write the medians here")
    options = parser.parse_args()
    commands = PEERS | dict(p.split("=", 1) for p in options.peer) | ({"cloison": options.cloison} if options.cloison else {})
    runtimes = {name: shlex.split(command) for name, command in commands.items()
                if name != "runsc" or not options.without_runsc}
    rootfs = make_rootfs(options.held_out)
    if options.held_out:
        options.workloads = HERE / "held-out"
        options.only = options.only or [workload.stem for workload in options.workloads.glob("*.sh")]
    rows = measure(runtimes, rootfs, options.workloads, lambda n: not options.only or n in options.only,
                   options.runs, options.without_net)

    table = {row: {name: summary(by.get(name, []), statistics.median) for name in runtimes} for row, by in rows.items()}
    workloads = [row for row in table if row.endswith("-ms") and row != "start-ms"]
    if workloads:
        columns = {name: [table[row][name] for row in workloads] for name in runtimes}
        table["workloads-geomean-ms"] = {n: summary(c, statistics.geometric_mean) for n, c in columns.items()}
    print(f"{'':24}" + "".join(f"{name:>12} {'x runc':>7}" for name in runtimes))
    for row, by in table.items():
        base = by["runc"]
        cells = (f"{'failed':>12} {'':7}" if v is None or not base else f"{v:12.1f} {v / base:7.2f}" for v in by.values())
        print(f"{row:24}" + "".join(cells))
    if options.json:
        Path(options.json).write_text(json.dumps(table, indent=1))
    sys.exit(any(None in by.values() for by in table.values()))


if __name__ == "__main__":
    main()
