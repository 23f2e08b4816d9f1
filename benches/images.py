#!/usr/bin/env python3
"""Times images beside Docker and beside a directory: start, import, and two workloads. Prints medians.

Needs root, and a Docker daemon of its own, from which it removes the images that it loads.
"""
import argparse
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from bundle import make_rootfs

WORKLOADS = Path(__file__).resolve().parent / "workloads"
LARGE, SMALL = "cloison-bench:large", "cloison-bench:small"
Words = list[str | Path]


def call(*words: str | Path) -> None:
    subprocess.run(words, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)


def compare(title: str, commands: dict[str, Words], runs: int, before: Callable[[], None] = lambda: None) -> None:
    """Runs the commands in turn, so that a drift in the machine's speed reaches them all."""
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(runs):
        for name, words in commands.items():
            before()
            start = time.perf_counter()
            call(*words)
            times[name].append((time.perf_counter() - start) * 1000)
    medians = {name: statistics.median(figures) for name, figures in times.items()}
    first = next(iter(medians.values()))
    print(title)
    for name, median in medians.items():
        print(f"  {name:32}{median:10.1f} ms{median / first:8.2f}", flush=True)


def save(name: str, archive: Path, *tar_arguments: str | Path) -> None:
    with subprocess.Popen(["tar", "-c", *tar_arguments], stdout=subprocess.PIPE) as tar:
        subprocess.run(["docker", "import", "-", name], stdin=tar.stdout, stdout=subprocess.DEVNULL, check=True)
    call("docker", "save", "-o", archive, name)


def measure(cloison: Path, rootfs: Path, folder: Path) -> None:
    large, small = folder / "large.tar", folder / "small.tar"
    save(LARGE, large, "-C", rootfs, ".")
    save(SMALL, small, "-C", rootfs, "lib", "lib64", "usr/bin/true", "usr/lib64", "usr/lib/x86_64-linux-gnu/libc.so.6",
         "usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2")

    def forget() -> None:
        for remove in (["docker", "rmi", LARGE], [cloison, "image", "remove", LARGE]):
            subprocess.run([*map(str, remove)], capture_output=True, check=False)
        os.sync()

    loads: dict[str, Words] = {"docker load": ["docker", "load", "-i", large],
                               "cloison image load": [cloison, "image", "load", "-i", large]}
    compare(f"Import of {large.stat().st_size >> 20} MiB", loads, 3, forget)
    call(*loads["docker load"])
    call(cloison, "image", "load", "-i", small)
    os.sync()
    starts: dict[str, Words] = {
        "cloison do": [cloison, "do", "true"],
        "cloison do --image, small": [cloison, "do", "--image", SMALL, "true"],
        "cloison do --image, large": [cloison, "do", "--image", LARGE, "true"],
    }
    compare("Start", starts, 200)
    compare("Start, beside Docker", {"docker run": ["docker", "run", "--rm", "--network=none", LARGE, "true"],
                                     "cloison do --image, large": starts["cloison do --image, large"]}, 15)
    for workload in ("python-import", "go-build"):
        rest: Words = ["--user", "0", "--rw", ".:/workspace", "sh", "-ec", (WORKLOADS / f"{workload}.sh").read_text()]
        compare(workload, {"from a directory": [cloison, "do", "--rootfs", rootfs, "--env", "PATH=/usr/bin", *rest],
                           "from an image": [cloison, "do", "--image", LARGE, *rest]}, 5)
    call("docker", "rmi", LARGE, SMALL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cloison", type=Path)
    cloison, rootfs = parser.parse_args().cloison.resolve(), make_rootfs()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        os.environ["XDG_DATA_HOME"] = name
        (workspace := Path(name, "workspace")).mkdir()
        os.chdir(workspace)
        measure(cloison, Path(rootfs), Path(name))


if __name__ == "__main__":
    main()
