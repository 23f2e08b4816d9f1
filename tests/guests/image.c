// Checks that hold on Linux too, in a directory that has `first` (5,000 bytes of 'a'), `second` and `empty`.
// The argument chooses one.
#include "check.h"
#include <fcntl.h>
#include <linux/capability.h>
#include <signal.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <sys/xattr.h>

enum { PAGE = 4096, SIZE = 5000, MIB = 1 << 20 };

static int gives_sigbus(volatile char *address) {
  int status;
  pid_t child = fork();
  if (!child) signal(SIGBUS, _exit), _exit(*address & 1);
  CHECK(waitpid(child, &status, 0) == child);
  return status == W_EXITCODE(SIGBUS, 0);
}

// Two pages of the file, and then two past its end.
static void check_pages(char *pages) {
  CHECK(pages[SIZE - 1] == 'a' && !pages[SIZE] && !pages[2 * PAGE - 1]);
  CHECK(gives_sigbus(pages + 2 * PAGE) && gives_sigbus(pages + 3 * PAGE));
}

static void mappings(void) {
  int file = open("first", O_RDONLY), ends[2];
  CHECK(file >= 0 && !pipe(ends));
  for (int is_private = 0; is_private < 2; is_private++) {
    int flags = is_private ? MAP_PRIVATE : MAP_SHARED, protection = PROT_READ | (is_private ? PROT_WRITE : 0);
    char *pages = mmap(0, 4 * PAGE, protection, flags | MAP_POPULATE, file, 0);
    check_pages(pages);
    FAILS(write(ends[1], pages + 2 * PAGE, 1), EFAULT);
    if (is_private) pages[0] = 'p';

    char *room = mmap(0, 16 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(mremap(pages, 4 * PAGE, 5 * PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, room) == room);
    check_pages(room);
    CHECK(room[0] == (is_private ? 'p' : 'a'));
    FAILS(msync(pages + 3 * PAGE, PAGE, MS_ASYNC), ENOMEM);

    CHECK(!munmap(room + PAGE, 15 * PAGE));
    CHECK(mremap(room, PAGE, 4 * PAGE, 0) == room && mremap(room, 4 * PAGE, 8 * PAGE, 0) == room);
    check_pages(room);
    CHECK(room[0] == (is_private ? 'p' : 'a') && gives_sigbus(room + 7 * PAGE));
    CHECK(*(char *)mmap(0, PAGE, protection, flags, file, PAGE) == 'a');
    CHECK(gives_sigbus(mmap(0, PAGE, protection, flags, file, 2 * PAGE)));
    CHECK(gives_sigbus(mmap(0, PAGE, protection, flags, open("empty", O_RDONLY), 0)));
  }
  char bytes[PAGE];
  CHECK(pread(file, bytes, PAGE, PAGE) == SIZE - PAGE && pread(file, bytes, PAGE, 2 * PAGE) == 0);
}

// Writes until the disk is full, and returns how many MiB went.
static int fill(const char *name) {
  static char bytes[MIB];
  int file = open(name, O_WRONLY | O_CREAT, 0600), count = 0;
  memset(bytes, 'x', MIB);
  while (write(file, bytes, MIB) == MIB) count++;
  FAILS(write(file, bytes, MIB), ENOSPC);
  CHECK(!close(file));
  return count;
}

// This one needs a disk of 8 MiB.
static void full(void) {
  CHECK(fill("a") == 8);
  FAILS(open("first", O_WRONLY), ENOSPC);
  CHECK(!unlink("a"));

  // A new file shows nothing of the one that had its pages.
  int file = open("sparse", O_RDWR | O_CREAT, 0600);
  char bytes[2 * PAGE], zeros[2 * PAGE] = {0};
  CHECK(pwrite(file, "", 1, 100) == 1 && !fallocate(file, 0, 0, 2 * PAGE) && !ftruncate(file, 1L << 40));
  CHECK(read(file, bytes, sizeof bytes) == sizeof bytes && !memcmp(bytes, zeros, sizeof bytes));

  // Holes that a mapping could fill count as written.
  CHECK(mmap(0, PAGE, PROT_WRITE, MAP_SHARED, file, 0) == MAP_FAILED && errno == ENOMEM);
  CHECK(!ftruncate(file, 6 * MIB));
  char *pages = mmap(0, 64 * MIB, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  memset(pages, 'm', 6 * MIB);
  FAILS(ftruncate(file, 9 * MIB), ENOSPC);
  CHECK(fill("b") == 2 && pread(file, bytes, 1, 5 * MIB) == 1 && bytes[0] == 'm');
  CHECK(!munmap(pages, 64 * MIB) && !close(file) && !unlink("sparse") && !unlink("b"));
  CHECK(fill("c") == 8);
}

static void capabilities(void) {
  struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3};
  struct __user_cap_data_struct sets[2];
  CHECK(!syscall(SYS_capget, &header, sets));
  printf("euid=%d permitted=%x effective=%x secure=%lu\n", geteuid(), sets[0].permitted, sets[0].effective, getauxval(AT_SECURE));
}

// This one needs root, and a file `second` that has capabilities.
static void dropped(void) {
  char value[24];
  ssize_t size = getxattr("second", "security.capability", value, sizeof value);
  CHECK(size == 20 && !chmod("second", 0700) && getxattr("second", "security.capability", 0, 0) == 20);
  FAILS(setxattr("second", "security.capability", value, 19, 0), EINVAL);
  CHECK(write(open("second", O_WRONLY), "x", 1) == 1);
  FAILS(getxattr("second", "security.capability", 0, 0), ENODATA);
  CHECK(!setxattr("second", "security.capability", value, size, 0) && !chown("second", 0, -1));
  FAILS(getxattr("second", "security.capability", 0, 0), ENODATA);
}

int main(int argc, char **argv) {
  if (!strcmp(argv[1], "mappings")) mappings();
  else if (!strcmp(argv[1], "full")) full();
  else if (!strcmp(argv[1], "dropped")) dropped();
  else capabilities();
}
