#!/usr/bin/env python3
"""Measures `cloison serve` through E2B's Python SDK: latency beside Docker, idle sandboxes, and churn.

Needs the package e2b, and an image with bash in an archive of `docker save`. The part `docker` needs a daemon of its own.
Exits with 1 if a target is missed.
"""
import argparse
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from e2b import Sandbox  # type: ignore[import-not-found, unused-ignore]

PARTS = ["latency", "docker", "idle", "churn"]
AT_ONCE = 32
RUNS = 50


@dataclass
class Server:
    pid: int
    state: Path
    records: Path

    def supervisors(self) -> list[int]:
        return [json.loads(file.read_text())["supervisor"] for file in self.state.glob("*/state.json")]

    def heap(self) -> float:
        """In MiB. Its PSS would change with the number of sandboxes that share its code."""
        return total(f"/proc/{self.pid}/status", "RssAnon:") / 1024

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.pid}/fd"))

    def leftovers(self) -> int:
        return len(os.listdir(self.state)) + len(os.listdir(self.records))


def call(*words: str | Path) -> str:
    return subprocess.run(words, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True).stdout


def milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1000


def report(name: str, figure: float, most: float | None = None) -> bool:
    verdict = "" if most is None else f"   target {most:.1f}: {'met' if figure <= most else 'MISSED'}"
    print(f"{name:56}{figure:10.1f}{verdict}", flush=True)
    return most is None or figure <= most


def total(path: str, *names: str) -> int:
    return sum(int(line.split()[1]) for line in Path(path).read_text().splitlines() if line.startswith(names))


def memory(pid: int) -> float:
    """The PSS and page tables of a process, in MiB."""
    return (total(f"/proc/{pid}/smaps_rollup", "Pss:") + total(f"/proc/{pid}/status", "VmPTE:")) / 1024


def family(pid: int) -> list[int]:
    children = [child for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()]
    return [pid, *(member for child in children for member in family(int(child)))]


def kernel_memory() -> float:
    return total("/proc/meminfo", "SUnreclaim:", "KernelStack:", "Percpu:") / 1024


@contextmanager
def serving(cloison: Path, archive: Path, image: str, most: int) -> Iterator[Server]:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, tempfile.TemporaryDirectory(dir="/dev/shm") as state:
        os.environ["XDG_DATA_HOME"] = folder
        call(cloison, "image", "load", "-i", archive)
        flags = ["--listen=127.0.0.1:0", f"--template={image}", f"--max-sandboxes={most}"]
        words = [str(cloison), "--root", state, "serve", *flags]
        with open(f"{folder}/log", "w") as log, subprocess.Popen(words, stdout=subprocess.PIPE, stderr=log, text=True) as server:
            assert server.stdout
            try:
                for _ in range(3):
                    name, value = server.stdout.readline().removeprefix("export ").strip().split("=")
                    os.environ[name] = value
                os.environ["E2B_DOMAIN"] = "localhost"
                yield Server(server.pid, Path(state), Path(folder, "cloison/serve/sandboxes"))
            finally:
                server.kill()
                for name in os.listdir(state):
                    call(cloison, "--root", state, "delete", "--force", name)


def used_sandbox() -> Sandbox:
    sandbox = Sandbox.create(timeout=3600)
    assert sandbox.commands.run("echo hello").stdout == "hello\n"
    return sandbox


def docker_times(archive: Path, image: str) -> tuple[float, float]:
    """Of a run and of an exec, with the command as the SDK gives it."""
    command, run = ["/bin/bash", "-l", "-c", "echo hello"], ["docker", "run", "--rm", "--network=none"]
    call("docker", "load", "-i", archive)
    first = statistics.median(milliseconds(lambda: call(*run, image, *command)) for _ in range(RUNS))
    container = call(*run, "--detach", image, "sleep", "3600").strip()
    further = statistics.median(milliseconds(lambda: call("docker", "exec", container, *command)) for _ in range(RUNS))
    call("docker", "rm", "--force", container)
    report("docker run, ms", first)
    report("docker exec, ms", further)
    return first, further


def latency(docker: tuple[float, float] | None) -> bool:
    first, further, kills, made = [], [], [], []
    for _ in range(RUNS):
        first.append(milliseconds(lambda: made.append(used_sandbox())))
        further += [milliseconds(lambda: made[-1].commands.run("echo hello")) for _ in range(5)]
        kills.append(milliseconds(made[-1].kill))
    return all([
        report("create and a first command, ms", statistics.median(first), max(50, docker[0] / 10) if docker else 50),
        report("a further command, ms", statistics.median(further), docker[1] / 10 if docker else None),
        report("kill, ms", statistics.median(kills)),
    ])


def idle(server: Server, count: int) -> bool:
    own, kernel = server.heap(), kernel_memory()
    with ThreadPoolExecutor(4) as pool:
        sandboxes = list(pool.map(lambda _: used_sandbox(), range(count)))
        processes = [pid for supervisor in server.supervisors() for pid in family(supervisor)]
        each = (sum(map(memory, processes)) + server.heap() - own) / count
        is_met = report(f"each of {count} idle sandboxes of user {os.getuid()}, MiB", each, 5)
        report("  and in the host's kernel, MiB", (kernel_memory() - kernel) / count)
        report("  host threads", sum(total(f"/proc/{pid}/status", "Threads:") for pid in processes) / count)
        report("  descriptors of the server, in all", server.descriptors())
        assert all(pool.map(lambda sandbox: sandbox.commands.run("echo still").stdout == "still\n", sandboxes))
        assert all(pool.map(lambda sandbox: sandbox.kill(), sandboxes))
    return is_met


def fails(_: int) -> bool:
    try:
        return not used_sandbox().kill()
    except Exception as error:
        print(repr(error), file=sys.stderr)
        return True


def churn(server: Server, rounds: int) -> bool:
    failures, sizes, descriptors, start = 0, [], [], time.perf_counter()
    with ThreadPoolExecutor(AT_ONCE) as pool:
        for _ in range(10):
            failures += sum(pool.map(fails, range(rounds // 10)))
            sizes.append(server.heap())
            descriptors.append(server.descriptors())
    report(f"{rounds} rounds, {AT_ONCE} at a time, a second", rounds / (time.perf_counter() - start))
    print("  the server after each tenth, MiB:", *(f"{size:.1f}" for size in sizes), "\n  its descriptors:", *descriptors)
    # Its threads, the allocator's arenas and the SDK's connections take the first rounds to reach their numbers.
    return all([
        report("  failures", failures, 0),
        report("  state and records that are left", server.leftovers(), 0),
        report("  growth over the second half, MiB", sizes[-1] - max(sizes[:5]), 2),
        report("  growth over the second half, descriptors", descriptors[-1] - max(descriptors[:5]), AT_ONCE),
    ])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cloison", type=Path)
    parser.add_argument("archive", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--idle", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=10_000)
    arguments, results = parser.parse_args(), []
    with tarfile.open(arguments.archive) as archive:
        manifest = archive.extractfile("manifest.json")
        assert manifest
        image = json.load(manifest)[0]["RepoTags"][0]
    docker = docker_times(arguments.archive, image) if "docker" in arguments.parts else None
    with serving(arguments.cloison.resolve(), arguments.archive, image, max(arguments.idle, AT_ONCE)) as server:
        used_sandbox().kill()
        if "latency" in arguments.parts:
            results.append(latency(docker))
        if "churn" in arguments.parts:
            results.append(churn(server, arguments.rounds))
        if "idle" in arguments.parts:
            results.append(idle(server, arguments.idle))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
