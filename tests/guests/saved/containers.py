"""What container engines use: overlays and cgroups. It needs root."""

import errno, fcntl, mmap, select, struct
from checks import *

CLONE_NEWNS, CLONE_NEWCGROUP, MS_REC_PRIVATE, SYS_BPF = 0x20000, 0x2000000, 0x44000, 321


def read(path):
    with open(path) as file:
        return file.read()


def write(path, text):
    with open(path, "w") as file:
        file.write(str(text))


def mount(kind, path, options=""):
    os.makedirs(path, exist_ok=True), c("mount", b"none", path.encode(), kind.encode(), 0, options.encode())


def enter_tmpfs(flags=0):
    c("unshare", CLONE_NEWNS | flags), c("mount", None, b"/", None, MS_REC_PRIVATE, None)
    mount("tmpfs", "own"), os.chdir("own")


@check_in_child
def overlay():
    enter_tmpfs()
    for path in ["top/both", "bottom/both", "bottom/deep/er", "upper", "work"]:
        os.makedirs(path)
    for path in ["top/both/a", "bottom/both/b", "bottom/deep/er/c", "top/mapped", "top/moved", "top/gone"]:
        write(path, path)
    mount("overlay", "m", "lowerdir=top:bottom,upperdir=upper,workdir=work"), os.chdir("m")
    unchanged, gone, mapped = (os.open(path, os.O_RDONLY) for path in ["deep/er/c", "gone", "mapped"])
    old = mmap.mmap(mapped, 0, prot=mmap.PROT_READ)
    write("mapped", "new"), os.unlink("gone"), os.rename("moved", "both/moved"), fcntl.flock(unchanged, fcntl.LOCK_EX)
    look = lambda: [(path, os.stat(path)[:4]) for path in ["both", "both/moved", "deep/er/c", "mapped"]]
    before, mounts = look(), read("/proc/self/mounts").splitlines()[-1]
    yield
    same((look(), read("/proc/self/mounts").splitlines()[-1]), (before, mounts))
    same((sorted(os.listdir(".")), sorted(os.listdir("both"))), (["both", "deep", "mapped"], ["a", "b", "moved"]))
    same((old[:], os.read(mapped, 99), os.read(gone, 99)), (b"top/mapped", b"new", b"top/gone"))
    fails(errno.EAGAIN, fcntl.flock, os.open("deep/er/c", os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    write("deep/er/c", "later")
    same((os.read(unchanged, 99), read("../upper/deep/er/c")), (b"later", "later"))


def forbid_devices(group):
    code, license = (ctypes.create_string_buffer(it) for it in [struct.pack("B7xB7x", 0xB7, 0x95), b"MIT"])
    program = c("syscall", SYS_BPF, 5, struct.pack("IIQQ", 15, 2, ctypes.addressof(code), ctypes.addressof(license)), 24)
    c("syscall", SYS_BPF, 8, struct.pack("III", os.open(group, os.O_RDONLY), program, 6), 12)


@check_in_child
def cgroups():
    enter_tmpfs(CLONE_NEWCGROUP), mount("cgroup2", "tree"), os.chdir("tree")
    top = os.path.basename(tempfile.mkdtemp(dir="."))
    frozen, (reader, writer) = f"{top}/frozen", os.pipe()
    os.mkdir(frozen), os.chown(f"{frozen}/cgroup.procs", 12, 34), write(f"{top}/cgroup.max.depth", 1)
    if (child := os.fork()) == 0:
        os._exit(len(os.read(reader, 9)))
    until(lambda: state(child) == "S")
    write(f"{frozen}/cgroup.procs", child), write(f"{frozen}/cgroup.freeze", 1)
    until(lambda: "frozen 1" in read(f"{frozen}/cgroup.events"))
    events, poll = os.open(f"{frozen}/cgroup.events", os.O_RDONLY), select.poll()
    os.read(events, 99), poll.register(events, select.POLLPRI), os.write(writer, b"abc")
    write(f"{top}/cgroup.procs", 0), c("unshare", CLONE_NEWCGROUP), forbid_devices(top)
    yield
    until(lambda: read(f"{frozen}/cgroup.events") == "populated 1\nfrozen 1\n")
    same((read(f"/proc/{child}/cgroup").splitlines()[-1], os.stat(f"{frozen}/cgroup.procs").st_gid), ("0::/frozen", 34))
    fails(errno.EPERM, os.open, "/dev/null", os.O_RDONLY), fails(errno.EAGAIN, os.mkdir, f"{frozen}/deeper")
    same((os.waitpid(child, os.WNOHANG), select.select([reader], [], [], 0)[0]), ((0, 0), [reader]))
    write(f"{frozen}/cgroup.freeze", 0)
    same((os.waitpid(child, 0)[1], len(poll.poll())), (3 << 8, 1))
    c("setns", os.open(f"/proc/{os.getppid()}/ns/cgroup", os.O_RDONLY), 0)
    write("cgroup.procs", 0), os.rmdir(frozen), os.rmdir(top)


main()
