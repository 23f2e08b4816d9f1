#!/usr/bin/env python3
"""Runs self-checking programs, one sandbox each, and counts those that exit 0.

Only those count that pass under runc first, so that Linux in the same container is the judge. Needs root and runc.

  suite.py target/release/cloison --folder programs
  suite.py target/release/cloison --command 'python3 -m test {}' --timeout 600 test_os test_io
"""
import argparse
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bundle import make_rootfs, run


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runtime", help="the runtime's command, with any global flags")
    parser.add_argument("names", nargs="*", help="what to run (default: every file of the folder)")
    parser.add_argument("--folder", type=Path, help="mounted read-only at /mnt")
    parser.add_argument("--command", default="/mnt/{}", help="a shell command in which {} stands for a name")
    parser.add_argument("--no-baseline", action="store_true", help="count every name, without asking runc")
    parser.add_argument("--jobs", type=int, default=4)
    parser.add_argument("--timeout", type=float, default=30, help="seconds for one program")
    parser.add_argument("--logs", type=Path, help="a folder for the output of each failure")
    options = parser.parse_intermixed_args()
    if options.folder and not options.folder.is_dir():
        parser.error(f"{options.folder} is not a folder")
    if not options.names and not options.folder:
        parser.error("give --folder, or names")
    return options


def failures(runtime: str, names: list[str], options: argparse.Namespace) -> dict[str, str]:
    """The output of each program that fails, by its name."""
    rootfs = make_rootfs()

    def failure(name: str) -> str | None:
        command = f"({options.command.replace('{}', shlex.quote(name))}) 2>&1; exit $?"
        seconds, output = run(shlex.split(runtime), rootfs, ["sh", "-c", command], timeout=options.timeout,
                              folder=options.folder)
        return output if seconds is None else None

    with ThreadPoolExecutor(options.jobs) as pool:
        return {name: output for name, output in zip(names, pool.map(failure, names)) if output is not None}


def main() -> None:
    options = parse()
    names = options.names or sorted(path.name for path in options.folder.iterdir() if path.is_file())
    if not options.no_baseline:
        left_out = failures("runc", names, options)
        print(f"{len(left_out)} of {len(names)} do not pass under runc, and are left out")
        names = [name for name in names if name not in left_out]
    failed = failures(options.runtime, names, options)
    for name, output in failed.items():
        print("FAIL", name)
        if options.logs:
            options.logs.mkdir(parents=True, exist_ok=True)
            (options.logs / f"{name.replace('/', '-')}.log").write_text(output)
    print(f"{len(names) - len(failed)} passed, {len(failed)} failed")
    sys.exit(bool(failed) or not names)


if __name__ == "__main__":
    main()
