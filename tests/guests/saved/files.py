"""Files, descriptors, locks, watches and mounts. Every check writes after the snapshot too, which no other clone may see."""

import errno, fcntl, select, socket, struct
from checks import *
from pathlib import Path

MS_RDONLY, MS_REMOUNT, MS_BIND, MS_SHARED, MNT_DETACH = 1, 32, 4096, 1 << 20, 2


def stat(path):
    found = os.lstat(path)
    return found[:7], found.st_mtime_ns, found.st_ctime_ns, found.st_blocks


def mount(source, target, kind=None, flags=0, options=None):
    c("mount", source, target, kind, long(flags), options)


@check
def contents_and_attributes():
    large = os.urandom(3 << 20)
    os.makedirs("tree/empty"), Path("tree/small").write_text("small"), Path("tree/large").write_bytes(large)
    os.link("tree/small", "tree/twin"), os.symlink("small", "tree/link"), os.chmod("tree/large", 0o4750)
    os.setxattr("tree/small", "user.note", b"kept"), os.utime("tree/empty", ns=(1, 2))
    os.pwrite(sparse := os.open("tree/sparse", os.O_CREAT | os.O_RDWR), b"end", 1 << 32)
    look = lambda: [(name, stat(f"tree/{name}")) for name in [".", *os.listdir("tree")]]
    before = look()
    yield
    same(look(), before)
    same((Path("tree/large").read_bytes(), os.getxattr("tree/link", "user.note")), (large, b"kept"))
    same((os.pread(sparse, 9, (1 << 32) - 1), os.lseek(sparse, 0, os.SEEK_DATA)), (b"\0end", 1 << 32))
    open("tree/twin", "a").write("er"), os.pwrite(fd := os.open("tree/large", os.O_RDWR), b"new", 4095)
    os.truncate(fd, 1 << 20 | 5), os.truncate(fd, 2 << 20), c("fallocate", fd, 3, long(8192), long(5000))
    expected = large[:4095] + b"new" + large[4098:8192] + bytes(5000) + large[13192 : 1 << 20 | 5]
    same((Path("tree/small").read_text(), Path("tree/large").read_bytes()), ("smaller", expected.ljust(2 << 20, b"\0")))
    Path("tree/new").touch(exist_ok=False)
    assert os.stat("tree/new").st_ino not in [found[0][1] for _, found in before]


@check
def acls_and_flags():
    GETFLAGS, SETFLAGS, NODUMP = 0x80086601, 0x40086602, 0x40
    flags_of = lambda path: struct.unpack("i", fcntl.ioctl(os.open(path, os.O_RDONLY), GETFLAGS, bytes(4)))[0]
    entries = [(1, 7, -1), (2, 5, os.getuid()), (4, 0, -1), (0x10, 7, -1), (0x20, 0, -1)]
    acl = struct.pack("I", 2) + b"".join(struct.pack("HHi", *entry) for entry in entries)
    os.mkdir("marked"), os.setxattr("marked", "system.posix_acl_default", acl)
    fcntl.ioctl(os.open("marked", os.O_RDONLY), SETFLAGS, struct.pack("i", flags_of("marked") | NODUMP))
    yield
    os.mkdir("marked/new")
    same(os.getxattr("marked/new", "system.posix_acl_access"), acl)
    same(flags_of("marked/new") & NODUMP, NODUMP)


@check_in_child
def pidfds_and_mdwe():
    ends, (wait, go) = socket.socketpair(), os.pipe()
    thread = threading.Thread(target=os.read, args=(wait, 1))
    thread.start(), ends[1].setsockopt(socket.SOL_SOCKET, 76, 1), ends[0].send(b"x"), c("prctl", 65, *map(long, [1, 0, 0, 0]))
    of_thread = os.pidfd_open(thread.native_id, os.O_EXCL)
    yield
    pid_of = lambda fd: int(Path(f"/proc/self/fdinfo/{fd}").read_text().split("\nPid:")[1].split()[0])
    pidfds = [of_thread, ends[0].getsockopt(socket.SOL_SOCKET, 77), *struct.unpack("i", ends[1].recvmsg(1, 64)[1][0][2])]
    same([*map(pid_of, pidfds), c("prctl", 66, *map(long, [0] * 4))], [thread.native_id, os.getpid(), os.getpid(), 1])
    os.write(go, b"x"), select.select([of_thread], [], [])


@check
def descriptors():
    Path("digits").write_text("0123456789"), Path("deleted").write_text("gone")
    first, appending, deleted = os.open("digits", os.O_RDONLY), os.open("digits", os.O_WRONLY | os.O_APPEND), os.open("deleted", os.O_RDONLY)
    second, only_path, unnamed = os.dup2(first, 500), os.open("digits", os.O_PATH), os.open(".", os.O_TMPFILE | os.O_RDWR)
    os.read(first, 3), os.unlink("deleted"), os.write(unnamed, b"named")
    program, command = os.open(sys.executable, os.O_RDONLY), os.open("/proc/self/cmdline", os.O_RDONLY)
    os.read(program, 1), os.read(command, 1)
    devices = [os.open(f"/dev/{name}", os.O_RDWR) for name in ["zero", "full"]]
    yield
    same((os.read(second, 2), os.read(first, 2), os.get_inheritable(first), os.get_inheritable(second)), (b"34", b"56", False, True))
    os.write(appending, b"!"), fails(errno.EBADF, os.read, only_path, 1)
    same((os.read(first, 9), os.read(deleted, 9), os.read(program, 3)), (b"789!", b"gone", b"ELF"))
    same(os.readlink(f"/proc/self/fd/{deleted}"), os.getcwd() + "/deleted (deleted)")
    same((os.read(command, 9), os.read(devices[0], 2)), (open("/proc/self/cmdline", "rb").read()[1:10], b"\0\0"))
    fails(errno.ENOSPC, os.write, devices[1], b"x")
    c("linkat", -100, f"/proc/self/fd/{unnamed}".encode(), -100, b"named", 0x400)
    same(Path("named").read_text(), "named")


@check
def a_listing_goes_on():
    os.mkdir("many"), os.mkdir("removed")
    names = [f"name-{number}" for number in range(3000)]
    for name in names:
        os.symlink("x", f"many/{name}")
    listings = [os.scandir(path) for path in ["many", os.path.dirname(os.__file__), "/proc/self"]]
    firsts, removed = [next(listing).name for listing in listings], os.open("removed", os.O_RDONLY)
    os.rmdir("removed")
    yield
    for first, listing, path in zip(firsts, listings, ["many", os.path.dirname(os.__file__), "/proc/self"]):
        same(sorted([first, *(entry.name for entry in listing)]), sorted(os.listdir(path)))
    fails(errno.ENOENT, lambda: os.mkdir("below", dir_fd=removed))


@check
def locks():
    opened = lambda: os.open("locked", os.O_CREAT | os.O_RDWR)
    lock = lambda fd, command, start: fcntl.fcntl(fd, command, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, start, 10, 0))

    def holder():
        fd = opened()
        fcntl.flock(fd, fcntl.LOCK_EX), lock(fd, fcntl.F_SETLK, 0), lock(fd, fcntl.F_OFD_SETLK, 10)
        yield

    finish, fd = forked(holder), opened()
    waiter = blocked(lock, fd, fcntl.F_SETLKW, 0)
    yield
    fails(errno.EAGAIN, fcntl.flock, fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    for start in 5, 15:
        fails(errno.EAGAIN, lock, fd, fcntl.F_SETLK, start)
    lock(fd, fcntl.F_SETLK, 20), finish(), waiter(), fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)


@check
def watches():
    os.mkdir("watched")
    queue = c("inotify_init1", os.O_NONBLOCK)
    watch = c("inotify_add_watch", queue, b"watched", 0x100)
    os.symlink("x", "watched/early")
    yield
    os.symlink("x", "watched/late")
    events = [(wd, mask, name.rstrip(b"\0")) for wd, mask, _, _, name in struct.iter_unpack("iIII16s", os.read(queue, 999))]
    same(events, [(watch, 0x100, b"early"), (watch, 0x100, b"late")])
    same((c("inotify_add_watch", queue, b"watched", 0x100), c("inotify_add_watch", queue, b".", 0x100)), (watch, watch + 1))


@check_in_child
def mounts():
    ids = {"uid_map": f"0 {os.getuid()} 1", "setgroups": "deny", "gid_map": f"0 {os.getgid()} 1"}
    c("unshare", 0x10000000 | 0x20000)
    for name, text in ids.items():
        Path("/proc/self", name).write_text(text)
    for name in "small", "peer", "fixed", "detached", "full":
        os.mkdir(name)
    mount(b"none", b"full", b"tmpfs", options=b"size=16k"), Path("full/file").write_bytes(bytes(16384))
    mount(b"none", b"small", b"tmpfs", options=b"size=16k"), mount(None, b"small", flags=MS_SHARED)
    mount(b"small", b"peer", flags=MS_BIND), os.mkdir("small/below"), Path("small/file").write_bytes(bytes(8192))
    mount(b"small", b"fixed", flags=MS_BIND), mount(None, b"fixed", flags=MS_REMOUNT | MS_BIND | MS_RDONLY)
    mount(b"none", b"detached", b"tmpfs"), Path("detached/file").write_text("held")
    held = os.open("detached", os.O_RDONLY)
    c("umount2", b"detached", MNT_DETACH)
    busy, table = os.open("peer/file", os.O_RDONLY), Path("/proc/self/mountinfo").read_text()
    yield
    same((Path("/proc/self/mountinfo").read_text(), os.listdir(held), os.listdir("detached")), (table, ["file"], []))
    os.pwrite(os.open("full/file", os.O_WRONLY), b"overwritten", 4090), os.truncate("full/file", 13000)
    fails(errno.EROFS, os.mkdir, "fixed/new"), fails(errno.ENOSPC, Path("small/more").write_bytes, bytes(12288))
    mount(b"none", b"small/below", b"tmpfs"), os.mkdir("small/below/spread")
    same(os.listdir("peer/below"), ["spread"])
    c("umount2", b"small/below", 0), fails(errno.EBUSY, c, "umount2", b"peer", 0)
    os.close(busy), c("umount2", b"peer", 0)


@check_in_child
def landlock_goes_on_confining():
    os.mkdir("allowed"), open("allowed/file", "w").close(), open("denied", "w").close()
    read, truncate = 4, 1 << 14
    ruleset = c("syscall", 444, struct.pack("Q", read | truncate), long(8), 0)
    c("syscall", 445, ruleset, 1, struct.pack("=Qi", read, os.open("allowed", os.O_PATH)), 0)
    c("prctl", 38, long(1), long(0), long(0), long(0)), c("syscall", 446, ruleset, 0)
    writer = os.open("denied", os.O_WRONLY)
    yield
    fails(errno.EACCES, open, "denied"), fails(errno.EACCES, os.ftruncate, writer, 0)
    c("syscall", 446, ruleset, 0), open("allowed/file").close()


@check_in_child
def mounts_that_are_half_made():
    uid, gid = os.geteuid(), os.getegid()
    c("unshare", 0x1002_0000), os.mkdir("attached")
    for name, text in ("setgroups", "deny"), ("uid_map", f"0 {uid} 1"), ("gid_map", f"0 {gid} 1"):
        os.write(os.open(f"/proc/self/{name}", os.O_WRONLY), text.encode())
    early, late = [c("syscall", 430, b"tmpfs", 0) for _ in range(2)]
    c("syscall", 431, early, 1, b"mode", b"711", 0), c("syscall", 431, late, 6, None, None, 0)
    os.mkdir("made", dir_fd=(tree := c("syscall", 432, late, 0, 0)))
    yield
    c("syscall", 429, tree, b"", -100, b"attached", 4), c("syscall", 431, early, 6, None, None, 0)
    same((os.listdir("attached"), os.stat(c("syscall", 432, early, 0, 0)).st_mode & 0o777), (["made"], 0o711))


main()
