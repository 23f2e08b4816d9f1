"""What the checks of snapshots share. Each check is a generator: it sets something up, yields for the snapshot, and then
checks that all is as it was. Each passes on Linux too.
"""

import ctypes, faulthandler, os, sys, tempfile, threading, time, traceback

libc = ctypes.CDLL(None, use_errno=True)
long = ctypes.c_long
checks = []
check = checks.append
LONG_WAIT = 3600


def same(found, expected):
    assert found == expected, f"{found!r:.300} is not {expected!r:.300}"


def fails(number, call, *arguments):
    try:
        result = call(*arguments)
    except OSError as error:
        return same(error.errno, number)
    raise AssertionError(f"it gave {result!r}")


def c(name, *arguments):
    result = getattr(libc, name)(*arguments)
    if result == -1:
        raise OSError(ctypes.get_errno(), name)
    return result


def until(condition):
    while not condition():
        time.sleep(0.005)


def blocked(call, *arguments):
    """Starts a call in a thread, waits until that sleeps, and gives a function that gives its result."""
    results = []
    thread = threading.Thread(target=lambda: results.append(call(*arguments)), daemon=True)
    thread.start()
    until(lambda: open(f"/proc/self/task/{thread.native_id}/stat").read().rsplit(") ")[1][0] == "S")
    return lambda: thread.join() or results[0]


def state(pid):
    return open(f"/proc/{pid}/stat").read().rsplit(") ")[1][0]


def forked(body):
    """Runs a check in a child up to its yield. Gives a function that has it finish."""
    (paused, pause), (resumed, resume) = os.pipe(), os.pipe()
    if (pid := os.fork()) == 0:
        try:
            for _ in body():
                os.write(pause, b"x"), os.read(resumed, 1)
            os._exit(0)
        finally:
            traceback.print_exc(), os._exit(1)
    os.close(pause), os.read(paused, 1)
    return lambda: os.write(resume, b"x") and same(os.waitpid(pid, 0)[1], 0)


def check_in_child(body):
    def start():
        finish = forked(body)
        yield
        finish()

    check(start)


def main(first=()):
    """The snapshot is taken between the line of output and the line of input."""
    os.chdir(tempfile.mkdtemp(dir="/tmp"))
    running = [start() for start in sorted(checks, key=lambda start: start.__name__ not in first)]
    for one in running:
        next(one)
    print("ready", flush=True)
    same(sys.stdin.readline(), "go\n")
    faulthandler.dump_traceback_later(60, exit=True)
    has_failed = False
    for one in running:
        try:
            next(one, None)
        except Exception:
            has_failed = True
            traceback.print_exc()
    print("failed" if has_failed else "as it was")
