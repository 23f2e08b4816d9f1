#include "syscalls.h"
#include <linux/mempolicy.h>

static char *hole(void) {
  char *page = new_pages(1);
  return OK(munmap(page, PAGE)), page;
}
static int can_write(char *address) { return read(OK(open("/dev/zero", O_RDONLY)), address, 1) == 1; }
static long locked_kib(void) { return atol(strstr(text_of("/proc/self/status"), "VmLck:") + 6); }
static void limit_locking(long bytes) { OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){bytes, bytes})); }
static int policy_at(char *address) {
  int policy;
  return OK(syscall(SYS_get_mempolicy, &policy, NULL, 0L, address, address ? MPOL_F_ADDR : 0)), policy;
}
static unsigned long first_node = 1;

SYSCALL(mmap) {
  int file = plain(O_RDWR);
  char *shared = (char *)CALL(NULL, 5L, READ_WRITE, MAP_SHARED, file, 0L), *private = (char *)CALL(NULL, 5L, READ_WRITE, MAP_PRIVATE, file, 0L);
  *shared = 'j', private[1] = 'o', CHECK(!strcmp(private, "jollo") && !strcmp(text_of("plain"), "jello"));
  GIVES(private, private, 1L, PROT_READ, ANONYMOUS | MAP_FIXED, -1, 0L), EQUAL(*private, 0);
  FD_ERRORS(NULL, 1L, PROT_READ, MAP_PRIVATE, fd, 0L);
  ERROR(EACCES, NULL, 1L, READ_WRITE, MAP_SHARED, plain(O_RDONLY), 0L), ERROR(EACCES, NULL, 1L, PROT_READ, MAP_PRIVATE, plain(O_WRONLY), 0L);
  ERROR(EINVAL, NULL, 0L, 0, ANONYMOUS, -1, 0L), ERROR(EINVAL, NULL, 1L, 0, MAP_ANONYMOUS, -1, 0L), ERROR(EINVAL, NULL, 1L, 0, MAP_PRIVATE, file, 1L);
  ERROR(EINVAL, shared + 1, 1L, 0, ANONYMOUS | MAP_FIXED, -1, 0L), ERROR(EEXIST, shared, 1L, 0, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0L);
  ERROR(ENODEV, NULL, 1L, PROT_READ, MAP_PRIVATE, pipe_end(0, ""), 0L), ERROR(ENOMEM, NULL, 1L << 60, 0, ANONYMOUS, -1, 0L);
  ERROR(EOPNOTSUPP, NULL, 1L, 0, MAP_SHARED_VALIDATE | 1 << 21, file, 0L), ERROR(EOVERFLOW, NULL, 2L * PAGE, 0, MAP_PRIVATE, file, -4096L);
}
SYSCALL(munmap) {
  char *pages = new_pages(3);
  CALL(pages + PAGE, 1L), CHECK(can_write(pages) && !can_write(pages + PAGE) && can_write(pages + 2 * PAGE)), CALL(pages + PAGE, 1L);
  ERROR(EINVAL, pages + 1, 1L), ERROR(EINVAL, pages, 0L), ERROR(EINVAL, pages, -4096L);
}
SYSCALL(mprotect) {
  char *pages = new_pages(2);
  CALL(pages, 1L, PROT_READ), CHECK(!can_write(pages) && can_write(pages + PAGE)), CALL(pages, 1L, READ_WRITE), CHECK(can_write(pages));
  ERROR(EINVAL, pages + 1, 1L, 0L), ERROR(EINVAL, pages, 1L, 0x100L), ERROR(ENOMEM, hole(), 1L, 0L);
  ERROR(EACCES, mmap(0, 1, PROT_READ, MAP_SHARED, plain(O_RDONLY), 0), 1L, (long)READ_WRITE);
}
SYSCALL(mremap) {
  char *pages = new_pages(2), *target = new_pages(1);
  *pages = 'x', ERROR(ENOMEM, pages, 1L, 3L * PAGE, 0L), ERROR(EFAULT, hole(), 1L, 2L * PAGE, 0L), ERROR(EINVAL, pages + 1, 1L, 1L, 0L);
  ERROR(EINVAL, pages, 1L, 0L, 0L), ERROR(EINVAL, pages, 1L, 1L, (long)MREMAP_FIXED, target), ERROR(EINVAL, pages, 0L, 1L, (long)MREMAP_MAYMOVE);
  pages = (char *)CALL(pages, 1L, 3L * PAGE, (long)MREMAP_MAYMOVE), CHECK(*pages == 'x' && can_write(pages + 2 * PAGE));
  GIVES(target, pages, 1L, 1L, (long)(MREMAP_MAYMOVE | MREMAP_FIXED), target), CHECK(*target == 'x' && !can_write(pages));
}
SYSCALL(mseal) {
  char *page = new_pages(1);
  ERROR(EINVAL, page + 1, 1L, 0L), ERROR(EINVAL, page, 1L, 1L), ERROR(ENOMEM, hole(), 1L, 0L), CALL(page, 1L, 0L), FAILS(munmap(page, 1), EPERM);
}
SYSCALL(brk) {
  char *end = (char *)CALL(NULL);
  GIVES(end + 3 * PAGE, end + 3 * PAGE), CHECK(can_write(end + 2 * PAGE)), GIVES(end, end), CHECK(!can_write(end + 2 * PAGE));
  OK(setrlimit(RLIMIT_DATA, &(struct rlimit){PAGE, PAGE})), GIVES(end, end + (1 << 24));
}
SYSCALL(madvise) {
  char *page = new_pages(1), *file = mmap(0, 1, READ_WRITE, MAP_PRIVATE, plain(O_RDONLY), 0);
  *page = *file = 'x', CALL(page, 1L, MADV_WILLNEED), CALL(file, 1L, MADV_DONTNEED), CALL(page, 1L, MADV_WIPEONFORK);
  CHECK(*file == 'h' && *page == 'x' && !reap(CHILD(EQUAL(*page, 0)))), CALL(page, 1L, MADV_DONTNEED), EQUAL(*page, 0);
  ERROR(EINVAL, page + 1, 1L, 0), ERROR(EINVAL, page, 1L, 999), ERROR(EINVAL, file, 1L, MADV_FREE), ERROR(ENOMEM, hole(), 1L, 0), ERROR(EACCES, file, 1L, MADV_REMOVE);
}
SYSCALL(msync) {
  char *file = mmap(0, 1, READ_WRITE, MAP_SHARED, plain(O_RDWR), 0);
  *file = 'j', CALL(file, 1L, MS_SYNC), CHECK(!strcmp(text_of("plain"), "jello"));
  ERROR(EINVAL, file + 1, 1L, MS_SYNC), ERROR(EINVAL, file, 1L, MS_SYNC | MS_ASYNC), ERROR(EINVAL, file, 1L, 8), ERROR(ENOMEM, hole(), 1L, MS_SYNC);
}
SYSCALL(mincore) {
  char *pages = new_pages(2);
  *pages = 1, CALL(pages, 2L * PAGE, buffer), CHECK(buffer[0] == 1 && buffer[1] == 0);
  ERROR(EINVAL, pages + 1, 1L, buffer), ERROR(ENOMEM, hole(), 1L, buffer), ERROR(EFAULT, pages, 1L, BAD);
}
SYSCALL(remap_file_pages) {
  int fd = OK(memfd_create("", 0));
  OK(pwrite(fd, "x", 1, PAGE));
  char *pages = mmap(0, 2 * PAGE, PROT_READ, MAP_SHARED, fd, 0);
  CALL(pages, (long)PAGE, 0L, 1L, 0L), EQUAL(*pages, 'x'), ERROR(EINVAL, pages, (long)PAGE, 1L, 0L, 0L), ERROR(EINVAL, new_pages(1), (long)PAGE, 0L, 0L, 0L);
}
SYSCALL(set_mempolicy) {
  CALL(MPOL_BIND, &first_node, 2L), EQUAL(policy_at(0), MPOL_BIND);
  ERROR(EINVAL, 99, NULL, 0L), ERROR(EINVAL, MPOL_BIND, NULL, 0L), ERROR(EINVAL, MPOL_DEFAULT, &first_node, 2L), ERROR(EFAULT, MPOL_BIND, BAD, 2L);
}
SYSCALL(get_mempolicy) {
  int policy = -1;
  CALL(&policy, NULL, 0L, NULL, 0L), EQUAL(policy, MPOL_DEFAULT), CALL(NULL, buffer, 4096L, NULL, (long)MPOL_F_MEMS_ALLOWED), CHECK(*buffer & 1);
  ERROR(EINVAL, &policy, NULL, 0L, NULL, 8L), ERROR(EINVAL, &policy, NULL, 0L, buffer, 0L), ERROR(EFAULT, &policy, NULL, 0L, hole(), (long)MPOL_F_ADDR);
}
SYSCALL(mbind) {
  char *page = new_pages(1);
  CALL(page, 1L, MPOL_INTERLEAVE, &first_node, 2L, 0), EQUAL(policy_at(page), MPOL_INTERLEAVE);
  ERROR(EINVAL, page + 1, 1L, MPOL_DEFAULT, NULL, 0L, 0), ERROR(EINVAL, page, 1L, 99, NULL, 0L, 0), ERROR(EFAULT, hole(), 1L, MPOL_BIND, &first_node, 2L, 0);
  ERROR(EPERM, page, 1L, MPOL_DEFAULT, NULL, 0L, MPOL_MF_MOVE_ALL);
}
SYSCALL(migrate_pages) {
  GIVES(0, 0, 2L, &first_node, &first_node), ERROR(ESRCH, NO_PID, 2L, &first_node, &first_node), ERROR(EFAULT, 0, 2L, BAD, &first_node);
}
SYSCALL(move_pages) {
  char *pages[] = {new_pages(1), hole()};
  int nodes[2];
  **pages = 1, CALL(0, 2L, pages, NULL, nodes, 0), CHECK(nodes[0] >= 0 && nodes[1] == -EFAULT);
  ERROR(ESRCH, NO_PID, 1L, pages, NULL, nodes, 0), ERROR(EINVAL, 0, 1L, pages, NULL, nodes, BAD_FLAG), ERROR(EPERM, 0, 1L, pages, NULL, nodes, MPOL_MF_MOVE_ALL);
}
static void require_locking(void) {
  if (mlock(buffer, 1)) SKIP("memory cannot be locked here");
  OK(munlock(buffer, 1));
}
static void lock_case(long number) {
  require_locking();
  char *pages = new_pages(3);
  CALL(pages + PAGE - 1, 2L, 0), EQUAL(locked_kib(), 8), ERROR(ENOMEM, hole(), 1L, 0);
  limit_locking(2 * PAGE), ERROR(ENOMEM, pages + 2 * PAGE, 1L, 0), limit_locking(0), ERROR(EPERM, pages, 1L, 0);
}
SYSCALL(mlock) { lock_case(number); }
SYSCALL(mlock2) { ERROR(EINVAL, buffer, 1L, BAD_FLAG), lock_case(number); }
SYSCALL(munlock) { require_locking(), OK(mlock(buffer, 1)), CALL(buffer, 1L), EQUAL(locked_kib(), 0), ERROR(ENOMEM, hole(), 1L); }
SYSCALL(mlockall) {
  require_locking(), ERROR(EINVAL, 0), ERROR(EINVAL, MCL_ONFAULT), CALL(MCL_FUTURE), new_pages(1), EQUAL(locked_kib(), 4);
  limit_locking(PAGE), ERROR(ENOMEM, MCL_CURRENT), limit_locking(0), ERROR(EPERM, MCL_CURRENT);
}
SYSCALL(munlockall) { require_locking(), OK(mlock(buffer, 1)), OK(mlockall(MCL_FUTURE)), CALL(), new_pages(1), EQUAL(locked_kib(), 0); }
SYSCALL(process_madvise) {
  int own = OK(syscall(SYS_pidfd_open, getpid(), 0)), other = OK(syscall(SYS_pidfd_open, idle_child(), 0));
  struct iovec ranges[2] = {{new_pages(2), 2 * PAGE}, {hole(), PAGE}};
  ERROR(EBADF, CLOSED, ranges, 1L, MADV_COLD, 0), ERROR(EINVAL, own, ranges, 1L, MADV_COLD, 1), ERROR(EFAULT, own, BAD, 1L, MADV_COLD, 0);
  ERROR(EINVAL, other, ranges, 1L, MADV_DONTNEED, 0), ERROR(EPERM, other, ranges, 1L, MADV_COLD, 0);
  if (RAW(own, ranges, 1L, MADV_COLD, 0) < 0 && errno == EPERM) SKIP("this kernel asks for CAP_SYS_NICE even for the caller's own memory");
  GIVES(2 * PAGE, own, ranges, 2L, MADV_COLD, 0), ERROR(ENOMEM, own, ranges + 1, 1L, MADV_COLD, 0);
}
