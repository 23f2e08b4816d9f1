"""Address spaces. Every check writes after the snapshot too, which no other clone may see."""

import errno, resource, signal
from checks import *
from mmap import MADV_DONTNEED, MADV_FREE, MAP_ANONYMOUS, MAP_PRIVATE, MAP_SHARED, PAGESIZE as PAGE, PROT_READ, PROT_WRITE

libc.mmap.restype = libc.mremap.restype = libc.sbrk.restype = long
MADV_DONTFORK, MADV_WIPEONFORK, MAP_NORESERVE, MREMAP_MAYMOVE, MREMAP_FIXED = 10, 18, 0x4000, 1, 2
RW = PROT_READ | PROT_WRITE


def mapped(pages, flags=MAP_PRIVATE, fd=-1, protection=RW):
    return c("mmap", None, long(pages * PAGE), protection, flags | MAP_ANONYMOUS * (fd < 0), fd, long(0))


def put(address, letters):
    """Fills a page with each letter."""
    for index, letter in enumerate(letters):
        ctypes.memset(address + index * PAGE, letter, PAGE)


def letters(address, count):
    pages = [ctypes.string_at(address + index * PAGE, PAGE) for index in range(count)]
    assert all(page == page[:1] * PAGE for page in pages)
    return bytes(page[0] for page in pages).replace(b"\0", b".")


def on_pages(name, address, pages, *arguments):
    return c(name, long(address), long(pages * PAGE), *arguments)


def file_of(contents):
    fd = os.open(".", os.O_TMPFILE | os.O_RDWR)
    os.write(fd, b"".join(bytes([letter]) * PAGE for letter in contents))
    return fd


def status_of_child(body):
    if (pid := os.fork()) == 0:
        os._exit(int(not body()))
    return os.waitpid(pid, 0)[1]


def figures(name, *keys):
    lines = [line.split() for line in open(f"/proc/self/{name}")]
    return [next(int(words[1]) for words in lines if words[0] == key) for key in keys]


@check_in_child
def memory_stays_resident():
    pages, peak = 2048, mapped(8192)
    put(peak, b"p" * 8192), on_pages("munmap", peak, 8192)
    put(address := mapped(pages), b"r" * pages)
    look = lambda: figures("status", "VmRSS:", "RssAnon:", "VmHWM:") + figures("smaps_rollup", "Anonymous:")
    before = look()
    yield
    on_pages("mincore", address, pages, present := ctypes.create_string_buffer(pages))
    same(present.raw, b"\1" * pages)
    for touch in lambda: None, lambda: letters(address, pages // 8), lambda: put(address, b"w" * pages):
        touch()
        # Of the pages of files, a restored process has only those that it has touched since.
        resident, *anonymous = [now - then for then, now in zip(before, look())]
        assert -8192 < resident < 6144 and all(abs(change) < 4096 for change in anonymous), (resident, anonymous)


def maps_line(address):
    return next(line.split()[:2] for line in open("/proc/self/maps") if line.startswith(f"{address:x}-"))


@check
def private_pages():
    start = mapped(42)
    on_pages("mprotect", start, 1, 0), on_pages("mprotect", start + 41 * PAGE, 1, 0)
    start += PAGE
    put(start, b"abcdefgh"), put(start + 10 * PAGE, b"i"), put(start + 12 * PAGE, b"\0" * 20 + b"j")
    line = maps_line(start)
    yield
    same((letters(start, 40), maps_line(start)), (b"abcdefgh..i" + b"." * 21 + b"j.......", line))
    put(start, b"x"), put(start + 9 * PAGE, b"y")
    same(letters(start, 11), b"xbcdefgh.yi")


@check
def a_discard_does_not_bring_saved_bytes_back():
    anonymous, backed = mapped(12), mapped(8, fd=file_of(b"filefile"))
    put(anonymous, b"abcdefghijkl"), put(backed, b"ABCDEF")
    yield
    on_pages("madvise", anonymous + PAGE, 2, MADV_DONTNEED), on_pages("madvise", backed + PAGE, 2, MADV_DONTNEED)
    same((letters(anonymous, 5), letters(backed, 8)), (b"a..de", b"AilDEFle"))
    on_pages("madvise", anonymous + 6 * PAGE, 2, MADV_FREE), put(anonymous + 6 * PAGE, b"x")
    assert letters(anonymous + 5 * PAGE, 4) in [b"fxhi", b"fx.i"]
    fails(errno.EINVAL, on_pages, "madvise", backed, 1, MADV_FREE)
    on_pages("munmap", anonymous + 8 * PAGE, 1)
    fails(errno.ENOMEM, on_pages, "madvise", anonymous + 8 * PAGE, 3, MADV_DONTNEED)
    same(letters(anonymous + 9 * PAGE, 3), b"..l")


@check
def a_mapping_moves_and_grows_whole():
    start, shrunk, target = mapped(16), mapped(12), mapped(24)
    put(start, b"abcdef"), put(start + 8 * PAGE, b"ghijklmn"), put(shrunk, b"abcdefghijkl")
    yield
    put(start + 7 * PAGE, b"x")
    same(on_pages("mremap", start, 16, long(24 * PAGE), MREMAP_MAYMOVE | MREMAP_FIXED, long(target)), target)
    same(letters(target, 24), b"abcdef.xghijklmn........")
    on_pages("mremap", shrunk, 12, long(6 * PAGE), 0)
    same(letters(on_pages("mremap", shrunk, 6, long(12 * PAGE), MREMAP_MAYMOVE), 12), b"abcdef......")


@check
def protections():
    hidden, fixed, reserved = mapped(5), mapped(1), mapped(1 << 28, MAP_PRIVATE | MAP_NORESERVE, protection=0)
    put(hidden, b"abcde"), put(fixed, b"f")
    on_pages("mprotect", hidden, 5, 0), on_pages("mprotect", fixed, 1, PROT_READ)
    on_pages("mprotect", far := reserved + (1 << 39), 1, RW), put(far, b"g")
    yield
    for touch in lambda: letters(hidden, 1), lambda: put(fixed, b"x"), lambda: letters(reserved, 1):
        same(status_of_child(touch) & 0x7F, signal.SIGSEGV)
    on_pages("mprotect", hidden, 5, RW)
    same(letters(hidden, 5) + letters(fixed, 1) + letters(far, 1), b"abcdefg")


@check
def what_a_fork_gets():
    wiped, withheld, copied = mapped(6), mapped(6), mapped(6)
    for start in wiped, withheld, copied:
        put(start, b"abcdef")
    on_pages("madvise", wiped, 6, MADV_WIPEONFORK), on_pages("madvise", withheld, 6, MADV_DONTFORK)
    yield
    same(status_of_child(lambda: put(copied, b"x") or letters(wiped, 6) + letters(copied, 6) == b"......xbcdef"), 0)
    same(status_of_child(lambda: letters(withheld, 1)) & 0x7F, signal.SIGSEGV)
    same(letters(wiped, 6) + letters(copied, 6), b"abcdefabcdef")


@check
def shared_pages():
    fd = file_of(b"file")
    anonymous, backed, private, inherited = mapped(4, MAP_SHARED), mapped(4, MAP_SHARED, fd), mapped(4, fd=fd), mapped(8)
    put(anonymous, b"ab"), put(backed, b"F"), put(private + 3 * PAGE, b"p"), put(inherited, b"abcdefgh")

    def child():
        put(inherited, b"c")
        yield
        same(letters(anonymous, 4) + letters(inherited, 8), b"aB..cbcdefgh")
        put(anonymous + 2 * PAGE, b"c"), put(backed + PAGE, b"I")

    finish = forked(child)
    yield
    same(letters(anonymous, 4) + letters(backed, 4), b"ab..File")
    put(anonymous + PAGE, b"B"), put(inherited + PAGE, b"x"), finish()
    os.pwrite(fd, b"L" * PAGE, 2 * PAGE)
    same([letters(start, 4) for start in [anonymous, backed, private, inherited]], [b"aBc.", b"FILe", b"FILp", b"axcd"])
    same(os.pread(fd, 1, PAGE), b"I")


@check_in_child
def the_heap_and_the_stack():
    c("sbrk", long(-c("sbrk", long(0)) % PAGE))
    put(start := c("sbrk", long(8 * PAGE)), b"abcdefgh")
    yield
    same(c("sbrk", long(-4 * PAGE)), start + 8 * PAGE), c("sbrk", long(6 * PAGE))
    same(letters(start, 10), b"abcd......")
    sys.setrecursionlimit(20_000)
    nested = []
    for _ in range(10_000):
        nested = [nested]
    same(len(repr(nested)), 20_002)


@check
def peak_size():
    put(start := mapped(16384), b"a" * 16384), on_pages("munmap", start, 16384)
    yield
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >= 65536


main()
