"""The host's side of size.rs. It runs in a mount namespace of its own, and $CLOISON is the command to test."""

import collections
import contextlib
import itertools
import os
import re
import subprocess
import sys
import time

TOP = os.getcwd()
DISK, STORE, TRACE = (f"{TOP}/{name}" for name in ("disk", "store", "trace"))
os.environ["XDG_STATE_HOME"] = STORE
REVIEW = "$CLOISON do --review --name r"

FILES = """mkdir -p d/e old to-file moved/in; seq 9000 >big; ln -s big link
    for name in edited gone touched one to-directory d/e/kept d/e/edited old/gone to-file/gone moved/in/file; do
        echo $name >$name
    done; ln one d/two"""
# No file is written twice, so each is either as it was or as it ends.
EDITS = """echo new >>edited; rm gone; echo more >>big; touch -d @1000000000 touched; echo new >>one; echo new >>d/e/edited
    mv moved renamed; rm -r old; ln -sf edited link; chmod 700 d; mkdir -p new/empty; seq 5000 >/tmp/added
    rm -r to-file; ln -s big to-file; rm to-directory; mkdir to-directory; ln edited to-directory/twin"""
SNAPSHOT = "find . -mindepth 1 -printf '%p %y %m %l\\n' -type f -exec cksum {} + | sort"


def shell(script, check=True, **variables):
    done = subprocess.run(["sh", "-ec", script], capture_output=True, text=True, env={**os.environ, **variables})
    assert not check or done.returncode == 0, done
    return done


@contextlib.contextmanager
def disks():
    for path in DISK, STORE:
        shell(f"mkdir -p {path}; mount -t tmpfs -o size=1g,nr_inodes=1m none {path}")
    os.mkdir(f"{DISK}/workspace")
    os.chdir(f"{DISK}/workspace")
    yield
    os.chdir(TOP)
    shell(f"umount -l {DISK} {STORE}")


def leave_room(path, kind, room):
    """Shrinks a file system until it has so many pages or inodes free."""
    status = os.statvfs(path)
    used = status.f_blocks - status.f_bfree if kind == "nr_blocks" else status.f_files - status.f_ffree
    shell(f"mount -o remount,{kind}={used + room} none {path}")


def make_room():
    for path in DISK, STORE:
        shell(f"mount -o remount,size=1g,nr_inodes=1m none {path}")


def snapshot():
    return shell(SNAPSHOT).stdout


def calls(command, names, **variables):
    shell(f"strace -f -qq -e signal=none -e trace={names} -o {TRACE} {command}", **variables)
    with open(TRACE) as trace:
        return re.findall(r"^\d+ +(\w+)\(", trace.read(), re.MULTILINE)


def populate(shape, size):
    """A deep tree has ten files or directories in each directory."""
    for number in range(size):
        path = f"f{number}" if shape == "flat" else "/".join(f"{number:05}")
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open(path, "w") as file:
            file.write("text\n")
    return [f"f{number}" if shape == "flat" else "/".join(f"{number:05}") for number in range(0, 2000, 100)]


def count(repeats, *sizes):
    """Prints the calls on files that each command makes, and its time without strace where it can be repeated."""
    rows = collections.defaultdict(list)

    def measure(name, command, timed=None):
        made, best = len(calls(command, "%file,getdents64")), float("inf")
        for _ in range(int(repeats) if timed else 0):
            started = time.monotonic()
            shell(timed if timed is not True else command)
            best = min(best, time.monotonic() - started)
        rows[f"{shape}: {name}"].append((made, f"{best * 1000:.0f} ms" if best < 1e9 else "-"))

    for shape, size in itertools.product(["flat", "deep"], map(int, sizes)):
        with disks():
            paths = populate(shape, size)
            edits = f"sed -i s/text/new/ {' '.join(paths[:10])}; rm {' '.join(paths[10:])}; echo new >added"
            measure("start", "$CLOISON do true", True)
            measure("start with --hide", "$CLOISON do --hide .env --hide '*.key' true", True)
            measure("start of a new review", f"{REVIEW} true", "$CLOISON do --review --name new$$ true")
            shell(f"rm -rf {STORE}/cloison/reviews/new*")
            walk = "grep -r text . | wc -l"
            assert int(shell(f'{REVIEW} sh -ec "$SCRIPT"', SCRIPT=f"{walk}; {edits}").stdout) == size
            rows[f"{shape}: entries of the review"].append((shell(f"find {STORE}").stdout.count("\n"), "-"))
            measure("start of a continued review", f"{REVIEW} true", True)
            measure("diff", "$CLOISON diff r", True)
            # Sources that have been read make `apply` look for later writes.
            shell(f"cat {' '.join(paths)}")
            measure("apply", "$CLOISON apply r")
            assert shell(f"cat {paths[0]} added").stdout == "new\nnew\n" and not os.path.exists(paths[10])
            measure("start and an edit", f"$CLOISON do sh -c 'echo more >>{paths[0]}'", True)
    for name, cells in rows.items():
        print(name, "|", *(made for made, _ in cells), "|", *(best for _, best in cells))


def start_review():
    """Returns the workspace as it is, and as the guest left it."""
    shell(FILES)
    return snapshot(), shell(f'{REVIEW} sh -ec "$SCRIPT"', SCRIPT=f"{EDITS}; cp /tmp/added .; {SNAPSHOT}").stdout


def assert_old_or_new(now, old, new, case):
    known = set(old.splitlines() + new.splitlines())
    strange = [line for line in now.splitlines() if line not in known and ".cloison-apply-r" not in line]
    assert not strange, (case, strange)

    def files(listing):
        return {line.split()[0] for line in listing.splitlines() if line.split()[1] in "fl"}

    assert files(old) & files(new) <= files(now), (case, now)


def finish_apply(old, new, case):
    assert_old_or_new(snapshot(), old, new, case)
    make_room()
    if os.listdir(f"{STORE}/cloison/reviews"):
        shell("$CLOISON apply r")
    assert snapshot() == new, (case, snapshot(), new)
    assert shell("stat -c %Y touched; stat -c %h one edited").stdout.split() == ["1000000000", "2", "2"], case
    assert not os.listdir(f"{STORE}/cloison/reviews"), case


def run_cases(cases, stride, first, attempt):
    cases = list(cases)[int(first) :: int(stride)]
    faults = 0
    for case in cases:
        with disks():
            faults += attempt(*case)
    assert faults, "no fault came about"
    print(f"{faults} faults came about, and {len(cases)} cases passed")


def points(names):
    """Each call as strace counts it."""
    return [(name, nth + 1) for name, total in collections.Counter(names).items() for nth in range(total)]


def interrupt(stride, first):
    changing = "openat,write,copy_file_range,ftruncate,fchmod,utimensat,fsync,mkdirat,symlinkat,linkat,unlinkat,/^rename"
    with disks():
        start_review()
        made = calls("$CLOISON apply r", changing)

    def attempt(point, fault):
        old, new = start_review()
        done = shell(f"strace -o /dev/null -e inject={point[0]}:{fault}:when={point[1]} $CLOISON apply r", check=False)
        finish_apply(old, new, (point, fault, done.stderr))
        return done.returncode != 0

    run_cases(itertools.product(points(made), ["signal=KILL", "error=ENOSPC"]), stride, first, attempt)


def fill_workspace(stride, first):
    def attempt(kind, room):
        old, new = start_review()
        # Removals free some space, and what is added needs more.
        leave_room(DISK, kind, room)
        leave_room(STORE, kind, 0)
        done = shell("$CLOISON apply r", check=False)
        assert done.returncode == 0 or "space left" in done.stderr, done
        assert ".cloison-apply" not in snapshot()
        finish_apply(old, new, (kind, room))
        return done.returncode != 0

    cases = [("nr_blocks", room) for room in range(20)] + [("nr_inodes", room) for room in range(4)]
    run_cases(cases, stride, first, attempt)


def check_review(old, case):
    """A later guest, `diff` and `apply` must agree on what the review holds. Returns that."""
    make_room()
    assert snapshot() == old, case
    seen = shell(f'{REVIEW} sh -ec "$SCRIPT"', SCRIPT=SNAPSHOT).stdout
    shell("$CLOISON diff r; $CLOISON apply r")
    assert snapshot() == seen, (case, snapshot(), seen)
    return seen


def edited():
    with disks():
        shell(f"{FILES}; {EDITS.replace('/tmp/added', '/dev/null')}")
        return snapshot()


def fill_layer(stride, first):
    def attempt(kind, room):
        shell(f"{FILES}; {REVIEW} true")
        old = snapshot()
        leave_room(STORE, kind, room)
        done = shell(f'{REVIEW} sh -c "$SCRIPT"', SCRIPT=f"{EDITS}; {SNAPSHOT}")
        assert check_review(old, (kind, room)) == done.stdout, (kind, room)
        # A copy that failed leaves the file as it was, and an append is all or nothing.
        sums = {line for line in done.stdout.splitlines() if line[0].isdigit() and line.endswith((" ./big", " ./one"))}
        assert len(sums) == 2 and sums <= set((old + new).splitlines()), (kind, room, sums)
        return "space left" in done.stderr

    new = edited()
    run_cases(itertools.product(["nr_blocks", "nr_inodes"], range(24)), stride, first, attempt)


def kill_run(stride, first):
    """strace counts each thread's calls by themselves, so the run is kept to one core."""
    pinned = f"taskset -c {min(os.sched_getaffinity(0))} {REVIEW} sh -ec \"$SCRIPT\""
    with disks():
        shell(f"{FILES}; {REVIEW} true")
        made = calls(pinned, "fchmodat,linkat,unlinkat,renameat2", SCRIPT=EDITS)

    def attempt(name, nth):
        shell(f"{FILES}; {REVIEW} true")
        old = snapshot()
        inject = f"strace -f -o /dev/null -e trace={name} -e inject={name}:signal=KILL:when={nth}"
        done = shell(f"{inject} {pinned}", check=False, SCRIPT=EDITS)
        shell("$CLOISON delete --force r", check=False)
        sums = [line for line in check_review(old, (name, nth)).splitlines() if line[0].isdigit()]
        assert {line.split()[0] for line in sums} <= set((old + new).split()), (name, nth, sums)
        return done.returncode != 0

    new = edited()
    run_cases(points(made), stride, first, attempt)


globals()[sys.argv[1]](*sys.argv[2:])
