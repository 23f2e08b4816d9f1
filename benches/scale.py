#!/usr/bin/env python3
"""Shows how cost grows with the work, what a busy host does to it, and eight sandboxes at once. Needs root, gcc and runc."""
import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bundle import make_rootfs, run, write_bundle

HERE = Path(__file__).resolve().parent
USUAL_SIZES = {"threads": 100, "processes": 50, "epoll": 1000, "entries": 10000, "files": 20000, "mappings": 3000}
SANDBOXES = 1000
AT_ONCE = 8
FSYNC_LOOP = "python3 -c 'import os\nf = os.open(\"log\", os.O_WRONLY | os.O_CREAT)\n" \
             "while True: os.pwrite(f, bytes(65536), 0); os.fsync(f)' >/dev/null 2>&1 &\n"


def checked(outcome: tuple[float | None, str]) -> tuple[float, str]:
    seconds, output = outcome
    return sys.exit(output) if seconds is None else (seconds, output)


def show(row: str, figures: list[float]) -> None:
    print(f"{row:32}" + "".join(f"{figure:12.1f}" for figure in figures), flush=True)


def start_sandboxes(runtime: str, rootfs: Path, count: int) -> list[float]:
    """The milliseconds that each start takes, of so many that all stay."""
    names = ["bench-" + uuid.uuid4().hex[:8] for _ in range(count)]
    quiet = subprocess.DEVNULL
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        write_bundle(Path(folder), rootfs, ["sleep", "600"])
        try:
            times = []
            for name in names:
                start = time.perf_counter()
                subprocess.run([runtime, "run", "--detach", "--bundle", folder, name],
                               stdin=quiet, stdout=quiet, stderr=quiet, check=True)
                times.append((time.perf_counter() - start) * 1000)
            return times
        finally:
            for name in names:
                subprocess.run([runtime, "delete", "--force", name], check=False)


@contextlib.contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as process:
        try:
            yield
        finally:
            process.kill()


def growth(runtimes: list[str], rootfs: Path) -> None:
    print(f"{'microseconds for each':32}{'runc':>12}{'x10':>12}{'cloison':>12}{'x10':>12}")
    with tempfile.TemporaryDirectory() as folder:
        program = f"{folder}/scale"
        subprocess.run(["gcc", "-O2", "-pthread", HERE / "scale.c", "-o", program], check=True)
        for kind, usual in USUAL_SIZES.items():
            show(f"{kind} ({usual})", [float(checked(run([runtime], rootfs, ["./scale", kind, str(size)], program))[1])
                                       for runtime in runtimes for size in (usual, 10 * usual)])


def sandboxes(runtimes: list[str], rootfs: Path) -> None:
    print(f"{'milliseconds for a start':32}{'runc':>12}{'cloison':>12}")
    columns = [start_sandboxes(runtime, rootfs, SANDBOXES) for runtime in runtimes]
    for last in (50, 200, SANDBOXES):
        show(f"{last - 49} to {last}", [statistics.median(times[last - 50:last]) for times in columns])


def neighbours(runtimes: list[str], rootfs: Path) -> None:
    print(f"{'milliseconds':32}{'runc':>12}{'cloison':>12}")

    def measure(row: str, script: str, cpus: float | None = None) -> None:
        def once(runtime: str) -> float:
            return checked(run([runtime], rootfs, ["sh", "-ec", script], cpus=cpus))[0] * 1000

        show(row, [sorted(once(runtime) for _ in range(3))[1] for runtime in runtimes])

    for name in ("git", "make"):
        script = (HERE / "workloads" / f"{name}.sh").read_text()
        measure(name, script)
        with busy_process():
            measure(f"{name}, beside a busy process", script)
        measure(f"{name}, on half a core", script, cpus=0.5)
        measure(f"{name}, beside a loop of fsync", f"{FSYNC_LOOP}mkdir work; cd work\n{script}")


def host_cpu_seconds() -> float:
    """Of the whole host, so that what the host's kernel does for a sandbox counts too."""
    user, nice, system, _idle, _iowait, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def task_switches() -> int:
    return next(int(line.split()[1]) for line in Path("/proc/stat").read_text().splitlines() if line.startswith("ctxt"))


def throughput(runtimes: list[str], rootfs: Path) -> None:
    print(f"{f'milliseconds for {AT_ONCE} at once':32}" +
          "".join(f"{name:>12}{'CPU':>12}{'k switches':>12}" for name in ("runc", "cloison")))
    rows = []
    for workload in sorted((HERE / "workloads").glob("*.sh")):
        args, figures, outputs = ["sh", "-ec", workload.read_text()], [], set()
        for runtime in runtimes:
            start, cpu, switches = time.perf_counter(), host_cpu_seconds(), task_switches()
            with ThreadPoolExecutor(AT_ONCE) as pool:
                runs = [pool.submit(run, [runtime], rootfs, args, timeout=600) for _ in range(AT_ONCE)]
            figures += [(time.perf_counter() - start) * 1000, (host_cpu_seconds() - cpu) * 1000,
                        (task_switches() - switches) / 1000]
            outputs |= {checked(it.result())[1] for it in runs}
        if len(outputs) > 1:
            sys.exit(f"{workload.stem} printed different things: {outputs}")
        show(workload.stem, figures)
        rows.append(figures)
    show("geometric mean", [statistics.geometric_mean(column) for column in zip(*rows)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cloison", help="the binary under test")
    parser.add_argument("part", nargs="?", choices=["growth", "sandboxes", "neighbours", "throughput"],
                        help="default: all")
    options = parser.parse_args()
    for part in (growth, sandboxes, neighbours, throughput):
        if options.part in (None, part.__name__):
            part(["runc", options.cloison], make_rootfs())


if __name__ == "__main__":
    main()
