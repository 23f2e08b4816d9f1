"""Processes, threads, signals, timers, clocks and namespaces."""

import errno, resource, signal, socket, struct
from checks import *
from signal import SIGALRM, SIGCONT, SIGKILL, SIGRTMIN, SIGSTOP, SIGUSR1, SIGUSR2

CLONE_NEWNS, CLONE_NEWUTS, CLONE_NEWUSER, CLONE_NEWPID = 0x20000, 0x4000000, 0x10000000, 0x20000000


def status(*names):
    return [line for line in open("/proc/self/status") if line.startswith(names)]


def sleeper():
    return os.posix_spawnp("sleep", ["sleep", "999"], os.environ, setpgroup=0)


@check
def children_in_each_state():
    zombie, stopped, waited = os.posix_spawnp("sh", ["sh", "-c", "exit 7"], os.environ), sleeper(), sleeper()
    os.kill(stopped, SIGSTOP)
    until(lambda: state(zombie) + state(stopped) == "ZT")
    waiter, start = blocked(os.waitpid, waited, 0), open(f"/proc/{waited}/stat").read().split()[21]
    yield
    same((state(zombie), state(stopped), open(f"/proc/{waited}/stat").read().split()[21]), ("Z", "T", start))
    same((os.waitpid(zombie, 0)[1], os.WSTOPSIG(os.waitpid(stopped, os.WUNTRACED)[1])), (7 << 8, SIGSTOP))
    os.kill(stopped, SIGCONT)
    assert os.WIFCONTINUED(os.waitpid(stopped, os.WCONTINUED)[1])
    os.killpg(stopped, SIGKILL), os.killpg(waited, SIGKILL)
    same((os.waitpid(stopped, 0)[1], waiter()), (SIGKILL, (waited, SIGKILL)))


@check_in_child
def attributes():
    os.setsid(), os.umask(0o27), os.nice(3), os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    resource.setrlimit(resource.RLIMIT_NOFILE, (77, 99))
    c("prctl", 15, b"renamed"), c("prctl", 36, 1), c("prctl", 29, long(12345)), c("personality", 0x40000)
    look = lambda: [
        (os.getpid(), os.getppid(), os.getsid(0), os.nice(0), os.sched_getaffinity(0), c("personality", -1 & 0xFFFF_FFFF)),
        (resource.getrlimit(resource.RLIMIT_NOFILE), c("prctl", 30), os.readlink("/proc/self/exe")),
        [open(f"/proc/self/{name}", "rb").read() for name in ["cmdline", "environ", "auxv", "limits"]],
        status("Name", "Umask", "Uid", "Gid", "Groups", "Cap", "NoNewPrivs", "SigBlk", "SigIgn", "SigCgt"),
    ]
    before = look()
    yield
    same(look(), before)


@check_in_child
def signals():
    caught, stack = [], ctypes.create_string_buffer(1 << 16)
    signal.signal(SIGUSR1, lambda *_: caught.append(1)), signal.signal(SIGUSR2, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [SIGUSR1, SIGRTMIN])
    c("sigaltstack", given := struct.pack("Pi4xQ", ctypes.addressof(stack), 0, len(stack)), None)
    signal.pthread_kill(threading.get_ident(), SIGUSR1)
    for value in 5, 6:
        c("sigqueue", os.getpid(), SIGRTMIN, long(value))
    yield
    c("sigaltstack", None, found := ctypes.create_string_buffer(24))
    same((found.raw, signal.sigpending()), (given, {SIGUSR1, SIGRTMIN}))
    # The value lies where a child's status would.
    same([signal.sigwaitinfo([SIGRTMIN]).si_status for _ in range(2)], [5, 6])
    os.kill(os.getpid(), SIGUSR2), signal.pthread_sigmask(signal.SIG_UNBLOCK, [SIGUSR1])
    same(caught, [1])


@check_in_child
def timers():
    signal.pthread_sigmask(signal.SIG_BLOCK, [SIGALRM, SIGUSR1, signal.SIGPROF])
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01), signal.setitimer(signal.ITIMER_PROF, LONG_WAIT)
    far, near = long(), long()
    for timer, time_left in (far, (0, 0, LONG_WAIT, 0)), (near, (0, 10_000_000, 0, 1)):
        c("timer_create", time.CLOCK_MONOTONIC, struct.pack("qii48x", 9, SIGUSR1, 0), ctypes.byref(timer))
        c("timer_settime", timer, 0, struct.pack("4q", *time_left), None)
    yield
    c("timer_gettime", far, found := (long * 4)())
    assert LONG_WAIT - 600 < found[2] < LONG_WAIT and LONG_WAIT - 600 < signal.getitimer(signal.ITIMER_PROF)[0] < LONG_WAIT + 1
    for _ in range(3):
        same((signal.sigwait([SIGALRM]), signal.sigwaitinfo([SIGUSR1]).si_status), (SIGALRM, 9))


@check
def clocks_never_go_back():
    coarse = 6
    ids = [time.CLOCK_MONOTONIC, time.CLOCK_MONOTONIC_RAW, time.CLOCK_BOOTTIME, coarse]
    ids += [time.CLOCK_PROCESS_CPUTIME_ID, time.CLOCK_THREAD_CPUTIME_ID]
    look = lambda: [*map(time.clock_gettime, ids), sum(os.times()[:4]), float(open("/proc/uptime").read().split()[0])]
    before = look()
    yield
    same([(then, now) for then, now in zip(before, look()) if not then <= now < then + 600], [])


@check_in_child
def threads_go_on_waiting():
    lock, word, (reader, writer) = threading.Lock(), ctypes.c_int(0), os.pipe()
    poll = c("epoll_create1", 0)
    c("epoll_ctl", poll, 1, reader, struct.pack("=IQ", 1, 0)), lock.acquire()
    waiters = [
        blocked(lambda: lock.acquire() and threading.get_native_id() == c("gettid")),
        blocked(c, "syscall", 202, ctypes.byref(word), 128, 0, struct.pack("2q", LONG_WAIT, 0)),
        blocked(c, "epoll_wait", poll, ctypes.create_string_buffer(12), 1, LONG_WAIT * 1000),
        blocked(c, "poll", ctypes.create_string_buffer(struct.pack("ihh", reader, 1, 0)), 1, LONG_WAIT * 1000),
    ]
    blocked(lambda: print("a sleep has ended:", libc.nanosleep(struct.pack("2q", LONG_WAIT, 0), None), flush=True))
    threads = os.listdir("/proc/self/task")
    yield
    same((os.listdir("/proc/self/task"), c("syscall", 202, ctypes.byref(word), 129, 9)), (threads, 1))
    lock.release(), os.write(writer, b"x")
    same([result() for result in waiters], [True, 0, 1, 1])


@check_in_child
def a_vfork_waits_for_its_child():
    os.mkfifo("gate")
    actions = [(os.POSIX_SPAWN_OPEN, 0, "gate", os.O_RDONLY, 0)]
    if (pid := os.fork()) == 0:
        os._exit(os.waitpid(os.posix_spawnp("sh", ["sh", "-c", "exit 3"], os.environ, file_actions=actions), 0)[1] >> 8)
    until(lambda: open(f"/proc/{pid}/task/{pid}/children").read())
    yield
    os.open("gate", os.O_WRONLY)
    same(os.waitpid(pid, 0)[1], 3 << 8)


@check_in_child
def a_tracee_stays_stopped():
    trace = lambda request, pid=0, data=0: c("ptrace", request, pid, None, data)
    if (pid := os.fork()) == 0:
        trace(0), os.kill(os.getpid(), SIGSTOP), os._exit(5)
    os.waitpid(pid, 0), trace(0x4200, pid, 1), trace(24, pid)
    same(os.waitpid(pid, 0)[1] >> 8, signal.SIGTRAP | 0x80)
    trace(12, pid, before := (long * 27)())
    yield
    trace(12, pid, after := (long * 27)())
    same((state(pid), after[:]), ("t", before[:]))
    trace(7, pid)
    same(os.waitpid(pid, 0)[1], 5 << 8)


@check_in_child
def a_seccomp_filter_holds():
    program = ctypes.create_string_buffer(
        b"".join(struct.pack("HBBI", *it) for it in [(0x20, 0, 0, 0), (0x15, 0, 1, 83), (6, 0, 0, 0x50000 | errno.EDOM), (6, 0, 0, 0x7FFF0000)])
    )
    c("prctl", 38, 1, 0, 0, 0), c("prctl", 22, 2, struct.pack("HP", 4, ctypes.addressof(program)))
    yield
    fails(errno.EDOM, os.mkdir, "forbidden")


@check_in_child
def a_seccomp_listener_holds_its_calls():
    RECEIVE, SEND, GETPGID = long(0xC0502100), long(0xC0182101), 121
    program = ctypes.create_string_buffer(
        b"".join(struct.pack("HBBI", *it) for it in [(0x20, 0, 0, 0), (0x15, 0, 1, GETPGID), (6, 0, 0, 0x7FC00000), (6, 0, 0, 0x7FFF0000)])
    )
    c("prctl", 38, 1, 0, 0, 0)
    listener = c("syscall", 317, 1, 8, struct.pack("HP", 4, ctypes.addressof(program)))

    def receive():
        c("ioctl", listener, RECEIVE, call := ctypes.create_string_buffer(80))
        return struct.unpack("Q24xq40x", call.raw)

    received = blocked(c, "getpgid", 1)
    first = receive()
    queued = blocked(c, "getpgid", 2)
    yield
    for number, argument in first, receive():
        c("ioctl", listener, SEND, struct.pack("QqiI", number, argument + 10, 0, 0))
    same((received(), queued()), (11, 12))


@check_in_child
def limits_on_namespaces_hold():
    c("unshare", CLONE_NEWUSER)
    open("/proc/sys/user/max_uts_namespaces", "w").write("1"), c("unshare", CLONE_NEWUTS)
    yield
    same(open("/proc/sys/user/max_uts_namespaces").read(), "1\n")
    fails(errno.ENOSPC, c, "unshare", CLONE_NEWUTS)


@check_in_child
def namespaces():
    uid = os.getuid()
    c("unshare", CLONE_NEWUSER | CLONE_NEWUTS | CLONE_NEWPID | CLONE_NEWNS)
    open("/proc/self/uid_map", "w").write(f"7 {uid} 1"), socket.sethostname("inner")
    links = lambda: [os.readlink(f"/proc/self/ns/{name}") for name in ["user", "uts", "pid", "mnt", "net"]]

    def first_process():
        c("mount", b"proc", b"/proc", b"proc", long(0), None)
        second, before = sleeper(), links()
        yield
        same((os.getpid(), os.getuid(), socket.gethostname(), links()), (1, 7, "inner", before))
        same((second, sleeper(), sorted(filter(str.isdigit, os.listdir("/proc")))), (2, 3, ["1", "2", "3"]))

    finish = forked(first_process)
    yield
    finish()


main()
