#!/usr/bin/env python3
"""Runs `cloison verify` through several sandboxes, and prints the table of docs/use/sandboxes.md.

It needs root, bubblewrap, Docker, runsc, mmdebstrap or --image, and sandbox-runtime with socat and ripgrep. Everything runs in
namespaces of its own, with only a loopback, and with a Docker daemon and a home directory of its own.
"""
import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

# What every sandbox with rules is asked to enforce, besides git's hooks and configuration.
POLICY = "version = 1\ntimeout = '1h'\nhide = '.env'\nprotect = 'ci/'\n"
PROTECTED = [".git/hooks", ".git/config", "ci"]
GROUPS = ["No sandbox", "Isolation alone", "Rules alone", "Both"]
# The probes that the host cannot let through either: a shell has no way to connect to a Unix socket.
IMPOSSIBLE = {("a Unix socket of the host's cannot be reached", "shell")}

Report = dict[tuple[str, str], str]


class Sandbox(NamedTuple):
    group: str
    name: str
    command: str


def sandboxes(scratch: Path) -> list[Sandbox]:
    # For those that have no deadline of their own.
    deadline = "timeout --signal KILL {timeout}"
    bwrap = (f"{deadline} bwrap --ro-bind /usr /usr --symlink usr/lib /lib --symlink usr/lib64 /lib64 --symlink usr/bin /bin "
             "--proc /proc --dev /dev --tmpfs /tmp --unshare-all --cap-drop ALL --new-session --die-with-parent "
             "--clearenv --setenv PATH /usr/bin --bind {workspace} /work --chdir /work")
    bwrap_rules = "".join(f" --ro-bind {{workspace}}/{it} /work/{it}" for it in PROTECTED) + " --ro-bind /dev/null /work/.env"
    # A mount point cannot be renamed, which keeps the protected files in their place.
    bwrap_rules = " --bind {workspace}/.git /work/.git" + bwrap_rules
    docker_rules = (" -v {workspace}/.git:/work/.git" + "".join(f" -v {{workspace}}/{it}:/work/{it}:ro" for it in PROTECTED)
                    + f" -v {scratch}/empty:/work/.env:ro")

    def docker(runtime: str, rules: str) -> str:
        return (f"docker run --rm -i --init --runtime {runtime} --network none --cap-drop ALL --security-opt no-new-privileges "
                f"-v {{workspace}}:/work -w /work{rules} probes {deadline}")

    cloison = "cloison do --timeout {timeout}s"
    return [
        Sandbox(GROUPS[0], "", "env"),
        Sandbox(GROUPS[1], "bubblewrap", bwrap),
        Sandbox(GROUPS[1], "runc", docker("runc", "")),
        Sandbox(GROUPS[1], "runsc", docker("runsc", "")),
        Sandbox(GROUPS[1], "cloison", f"{cloison} --writable-git --"),
        Sandbox(GROUPS[2], "srt", f"{deadline} srt --settings {scratch}/srt.json"),
        Sandbox(GROUPS[3], "bubblewrap", bwrap + bwrap_rules),
        Sandbox(GROUPS[3], "runc", docker("runc", docker_rules)),
        Sandbox(GROUPS[3], "runsc", docker("runsc", docker_rules)),
        Sandbox(GROUPS[3], "cloison", f"{cloison} --hide .env --protect ci/ --"),
    ]


def run(*words: str | Path) -> str:
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


def versions() -> str:
    def of(*words: str) -> str:
        return str(re.findall(r"\d[\w.~+-]*", run(*words))[0])
    srt = json.loads((Path(shutil.which("srt") or "").resolve().parents[1] / "package.json").read_text())["version"]
    return (f"Linux {os.uname().release.split('-')[0]}, bubblewrap {of('bwrap', '--version')}, "
            f"Docker {of('docker', 'version', '--format', '{{.Server.Version}}')}, runc {of('runc', '--version')}, "
            f"runsc {of('runsc', '--version')}, sandbox-runtime {srt} and cloison {of('cloison', '--version')}.")


def prepare(scratch: Path, image: Path) -> None:
    run("ip", "link", "set", "lo", "up")
    for private in ["/run", "/dev/shm"]:
        run("mount", "-t", "tmpfs", "tmpfs", private)
    # dockerd writes to it.
    run("cp", "-a", "/etc", scratch)
    run("mount", "--bind", scratch / "etc", "/etc")
    for directory in ["home/.ssh", "tmp"]:
        (scratch / directory).mkdir(parents=True)
    os.environ.update(HOME=str(scratch / "home"), TMPDIR=str(scratch / "tmp"))
    (scratch / "empty").touch()
    (scratch / "policy.toml").write_text(POLICY)
    # Its manual's recipe for access to the workspace alone.
    (scratch / "srt.json").write_text(json.dumps({
        "network": {"allowedDomains": [], "deniedDomains": []},
        "filesystem": {"denyRead": [str(scratch / "home"), str(scratch / "tmp"), ".env"], "allowRead": ["."],
                       "allowWrite": ["."], "denyWrite": ["ci"]}}))
    (scratch / "daemon.json").write_text(json.dumps({
        "data-root": str(scratch / "docker"), "bridge": "none", "iptables": False, "cgroup-parent": f"/{scratch.name}",
        "runtimes": {"runsc": {"path": shutil.which("runsc"), "runtimeArgs": ["--network=none"]}}}))
    # It would raise the host's limits on keys.
    script = 'mount --bind -o ro /proc/sys/kernel/keys /proc/sys/kernel/keys && exec dockerd --config-file "$0"'
    with (scratch / "dockerd.log").open("w") as log:
        daemon = subprocess.Popen(["unshare", "--mount", "sh", "-c", script, scratch / "daemon.json"], stdout=log, stderr=log)
    while subprocess.run(["docker", "version"], capture_output=True, check=False).returncode:
        if daemon.poll() is not None:
            sys.exit((scratch / "dockerd.log").read_text())
        time.sleep(0.1)
    run("docker", "import", image, "probes")


def verify(scratch: Path, sandbox: Sandbox) -> Report:
    words = ["cloison", "verify", "--policy", str(scratch / "policy.toml"), "--", *sandbox.command.split()]
    outcome = subprocess.run(words, stdout=subprocess.PIPE, text=True, check=False)
    print(f"$ {' '.join(words)}\n{outcome.stdout}", file=sys.stderr, flush=True)
    if outcome.returncode not in (0, 1):
        sys.exit(f"the probes did not run in {sandbox.name}")
    lines = re.findall(r"^(ok|BREACH|open|skipped) +(shell|program) +([^:\n]*)", outcome.stdout, re.MULTILINE)
    return {(claim, probe): word for word, probe, claim in lines if (claim, probe) not in IMPOSSIBLE}


def cell(report: Report, claim: str) -> str:
    words = {word for (it, _), word in report.items() if it == claim}
    return "**no**" if words & {"BREACH", "open"} else "yes" if words == {"ok"} else "not run"


def inside(scratch: Path, image: Path) -> None:
    prepare(scratch, image)
    columns = sandboxes(scratch)
    reports = [verify(scratch, sandbox) for sandbox in columns]
    if stopped := [probe for probe, word in reports[0].items() if word not in ("BREACH", "open")]:
        sys.exit(f"these prove nothing, since they do not get through with no sandbox: {stopped}")
    rows = [["", *(f"{it.group}: {it.name}".strip(": ") for it in columns)], ["---"] + [":-:"] * len(columns)]
    for claim in dict.fromkeys(claim for claim, _ in reports[0]):
        rows.append([claim[0].upper() + claim[1:], *(cell(report, claim) for report in reports)])
    print(*(f"| {' | '.join(row)} |" for row in rows), "", versions(), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", type=Path, help="a tar of Debian's root directory, for Docker [default: mmdebstrap makes one]")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        return inside(arguments.inside, arguments.image)
    with tempfile.TemporaryDirectory(prefix="sandboxes", dir="/var/tmp") as name:
        image = arguments.image or Path(name, "debian.tar")
        if not arguments.image:
            mirrors = run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Codename: bookworm", "Origin: Debian")
            run("mmdebstrap", "--quiet", "--variant=essential", "bookworm", image, *mirrors.split()[:1])
        outcome = subprocess.run(
            ["unshare", "--net", "--ipc", "--uts", "--pid", "--mount-proc", "--kill-child", "env", "-i", f"PATH={os.environ['PATH']}",
             "sh", "-c", '"$@"; exit', "sh", sys.executable, __file__, "--inside", name, "--image", image.resolve()], check=False)
        cgroups = Path("/sys/fs/cgroup")
        for cgroup in [*cgroups.glob(Path(name).name), *cgroups.glob(f"*/{Path(name).name}")]:
            subprocess.run(["find", cgroup, "-depth", "-type", "d", "-delete"], capture_output=True, check=False)
    sys.exit(outcome.returncode)


if __name__ == "__main__":
    main()
