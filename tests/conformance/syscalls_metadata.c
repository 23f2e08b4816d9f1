#include "syscalls.h"
#include <linux/magic.h>
#include <sys/inotify.h>
#include <sys/vfs.h>
#include <sys/xattr.h>
#include <utime.h>

static struct stat status;
static struct statfs space;

static int is_plain(void) {
  return status.st_mode == (S_IFREG | 0644) && status.st_size == 5 && status.st_nlink == 1 && status.st_uid == geteuid();
}
static const char *link_to_plain(void) { return symlink("plain", "link"), "link"; }
static int has_mode(int mode) { return status_of("plain").st_mode == (S_IFREG | mode); }
static int has_times(long accessed, long modified, long nanoseconds) {
  status = status_of("plain");
  return status.st_atime == accessed && status.st_mtime == modified && status.st_mtim.tv_nsec == nanoseconds;
}

SYSCALL(stat) {
  CALL(link_to_plain(), &status), CHECK(is_plain()), ERROR(EFAULT, "plain", BAD), ERROR(ENOENT, "", &status);
  PATH_ERRORS(path, &status);
}
SYSCALL(lstat) {
  CALL(link_to_plain(), &status), CHECK(S_ISLNK(status.st_mode)), CALL("plain", &status), CHECK(is_plain()), ERROR(EFAULT, "plain", BAD);
  PATH_ERRORS(path, &status);
}
SYSCALL(fstat) {
  CALL(plain(O_PATH), &status), CHECK(is_plain()), CALL(pipe_end(0, ""), &status), CHECK(S_ISFIFO(status.st_mode));
  ERROR(EBADF, CLOSED, &status), ERROR(EFAULT, plain(O_RDONLY), BAD);
}
SYSCALL(newfstatat) {
  CALL(plain(O_PATH), "", &status, AT_EMPTY_PATH), CHECK(is_plain());
  CALL(AT_FDCWD, link_to_plain(), &status, AT_SYMLINK_NOFOLLOW), CHECK(S_ISLNK(status.st_mode));
  AT_ERRORS(at, path, &status, 0);
  ERROR(EINVAL, AT_FDCWD, "plain", &status, BAD_FLAG), ERROR(ENOENT, AT_FDCWD, "", &status, 0);
}
SYSCALL(statx) {
  struct statx found;
  CALL(AT_FDCWD, link_to_plain(), 0, STATX_BASIC_STATS, &found);
  CHECK((found.stx_mask & STATX_BASIC_STATS) == STATX_BASIC_STATS && found.stx_size == 5 && found.stx_ino == status_of("plain").st_ino);
  CALL(AT_FDCWD, "/proc", 0, STATX_MNT_ID, &found), CHECK(found.stx_mask & STATX_MNT_ID && found.stx_attributes & STATX_ATTR_MOUNT_ROOT);
  AT_ERRORS(at, path, 0, 0, &found);
  ERROR(EINVAL, AT_FDCWD, "plain", BAD_FLAG, 0, &found), ERROR(EINVAL, AT_FDCWD, "plain", 0, STATX__RESERVED, &found), ERROR(EFAULT, AT_FDCWD, "plain", 0, 0, BAD);
}
SYSCALL(statfs) {
  CALL("/proc", &space), EQUAL(space.f_type, PROC_SUPER_MAGIC), CALL(".", &space), EQUAL(space.f_namelen, 255), ERROR(EFAULT, ".", BAD);
  PATH_ERRORS(path, &space);
}
SYSCALL(fstatfs) {
  CALL(pipe_end(0, ""), &space), EQUAL(space.f_type, PIPEFS_MAGIC), CALL(memfd_create("", 0), &space), EQUAL(space.f_type, TMPFS_MAGIC);
  ERROR(EBADF, CLOSED, &space), ERROR(EFAULT, plain(O_PATH), BAD);
}
SYSCALL(ustat) {
  dev_t device = status_of("/proc").st_dev;
  *buffer = 1, CALL(device, buffer), EQUAL(*buffer, 0), ERROR(EFAULT, device, BAD), ERROR(EINVAL, -1, buffer);
}
SYSCALL(sysfs) {
  long index = CALL(1, "proc");
  CALL(2, index, buffer), CHECK(!strcmp(buffer, "proc") && index < CALL(3));
  ERROR(EINVAL, 1, "no such thing"), ERROR(EINVAL, 2, 9999, buffer), ERROR(EINVAL, 4), ERROR(EFAULT, 2, index, BAD);
}
SYSCALL(access) {
  CALL("plain", R_OK | W_OK), ERROR(EACCES, "plain", X_OK), ERROR(EINVAL, "plain", 8);
  PATH_ERRORS(path, F_OK);
}
SYSCALL(faccessat) {
  CALL(open(".", O_PATH), "plain", W_OK), OK(chmod("plain", 0400)), ERROR(EACCES, AT_FDCWD, "plain", W_OK);
  AT_ERRORS(at, path, F_OK);
}
SYSCALL(faccessat2) {
  AT_ERRORS(at, path, F_OK, AT_EACCESS);
  CALL(AT_FDCWD, "loop", F_OK, AT_SYMLINK_NOFOLLOW), CALL(plain(O_PATH), "", R_OK, AT_EMPTY_PATH), ERROR(EINVAL, AT_FDCWD, "plain", F_OK, BAD_FLAG);
}
SYSCALL(chmod) {
  CALL(link_to_plain(), S_IFDIR | 0751), CHECK(has_mode(0751));
  PATH_ERRORS(path, 0600);
}
SYSCALL(fchmod) {
  CALL(plain(O_RDONLY), 0400), CHECK(has_mode(0400));
  FD_ERRORS(fd, 0600);
}
SYSCALL(fchmodat) {
  CALL(open(".", O_PATH), "plain", 0600), CHECK(has_mode(0600));
  AT_ERRORS(at, path, 0600);
}
SYSCALL(fchmodat2) {
  CALL(plain(O_PATH), "", 0600, AT_EMPTY_PATH), CHECK(has_mode(0600));
  AT_ERRORS(at, path, 0600, 0);
  ERROR(EOPNOTSUPP, AT_FDCWD, "loop", 0600, AT_SYMLINK_NOFOLLOW), ERROR(EINVAL, AT_FDCWD, "plain", 0600, BAD_FLAG);
}
// An id that is not the caller's takes a capability, and has no meaning in a user namespace that lacks it.
#define REFUSED(...) CHECK(RAW(__VA_ARGS__) == -1 && (errno == EPERM || errno == EINVAL))
SYSCALL(chown) {
  OK(chmod("plain", 04755)), CALL(link_to_plain(), geteuid(), getegid()), CHECK(has_mode(0755)), REFUSED("plain", geteuid() + 1, -1);
  PATH_ERRORS(path, -1, -1);
}
SYSCALL(lchown) {
  PATH_ERRORS(path, -1, -1);
  CALL("loop", geteuid(), getegid()), REFUSED("loop", geteuid() + 1, -1);
}
SYSCALL(fchown) {
  OK(chmod("plain", 04755)), CALL(plain(O_RDONLY), -1, -1), CHECK(has_mode(0755)), REFUSED(plain(O_RDONLY), -1, 54321);
  FD_ERRORS(fd, -1, -1);
}
SYSCALL(fchownat) {
  AT_ERRORS(at, path, -1, -1, 0);
  CALL(AT_FDCWD, "loop", -1, getegid(), AT_SYMLINK_NOFOLLOW), CALL(plain(O_PATH), "", geteuid(), -1, AT_EMPTY_PATH);
  ERROR(EINVAL, AT_FDCWD, "plain", -1, -1, BAD_FLAG);
}
SYSCALL(utime) {
  CALL("plain", &(struct utimbuf){1, 2}), CHECK(has_times(1, 2, 0)), CALL("plain", NULL), CHECK(status_of("plain").st_mtime > 2), ERROR(EFAULT, "plain", BAD);
  PATH_ERRORS(path, NULL);
}
SYSCALL(utimes) {
  CALL("plain", (struct timeval[]){{1}, {2, 3}}), CHECK(has_times(1, 2, 3000)), ERROR(EINVAL, "plain", (struct timeval[2]){{1, 1000000}});
  PATH_ERRORS(path, NULL);
}
SYSCALL(futimesat) {
  CALL(open(".", O_PATH), "plain", (struct timeval[]){{1}, {2, 3}}), CHECK(has_times(1, 2, 3000));
  AT_ERRORS(at, path, NULL);
}
SYSCALL(utimensat) {
  CALL(AT_FDCWD, "plain", (struct timespec[]){{1}, {2, 3}}, 0), CALL(plain(O_RDONLY), NULL, (struct timespec[]){{4}, {0, UTIME_OMIT}}, 0);
  CALL(AT_FDCWD, link_to_plain(), NULL, AT_SYMLINK_NOFOLLOW), CHECK(has_times(4, 2, 3));
  AT_ERRORS(at, path, NULL, 0);
  ERROR(EINVAL, AT_FDCWD, "plain", (struct timespec[2]){{0, -1}}, 0), ERROR(EINVAL, AT_FDCWD, "plain", NULL, BAD_FLAG), ERROR(EFAULT, AT_FDCWD, "plain", BAD, 0);
}

// The three forms of each call take a link to `plain`, its name, and a descriptor.
static void mark(void) {
  if (setxattr("plain", "user.a", "value", 5, 0) && errno == EOPNOTSUPP) SKIP("this file system has no extended attributes");
}
static void get_case(long number, long file) {
  mark(), GIVES(5, file, "user.a", NULL, 0), GIVES(5, file, "user.a", buffer, 9), CHECK(!strcmp(buffer, "value"));
  ERROR(ERANGE, file, "user.a", buffer, 4), ERROR(ENODATA, file, "user.b", buffer, 9), ERROR(EOPNOTSUPP, file, "other.a", buffer, 9);
}
static void set_case(long number, long file) {
  mark(), CALL(file, "user.a", "new", 3, XATTR_REPLACE), CALL(file, "user.b", "", 0, XATTR_CREATE), EQUAL(getxattr("plain", "user.a", 0, 0), 3);
  ERROR(EEXIST, file, "user.b", "", 0, XATTR_CREATE), ERROR(ENODATA, file, "user.c", "", 0, XATTR_REPLACE), ERROR(EINVAL, file, "user.c", "", 0, 4);
  ERROR(ERANGE, file, "", "", 0, 0), ERROR(E2BIG, file, "user.c", buffer, 65537, 0), ERROR(EPERM, file, "trusted.c", "", 0, 0), ERROR(EFAULT, file, "user.c", BAD, 1, 0);
}
static void list_case(long number, long file) {
  mark();
  long size = CALL(file, NULL, 0);
  GIVES(size, file, buffer, PAGE), CHECK(memmem(buffer, size, "user.a", 7)), ERROR(ERANGE, file, buffer, size - 1), ERROR(EFAULT, file, BAD, PAGE);
}
static void remove_case(long number, long file) {
  mark(), CALL(file, "user.a"), FAILS(getxattr("plain", "user.a", 0, 0), ENODATA), ERROR(ENODATA, file, "user.a"), ERROR(ERANGE, file, "");
}
#define THREE_FORMS(verb, ...) \
  SYSCALL(verb##xattr) { verb##_case(number, (long)link_to_plain()); PATH_ERRORS(path, __VA_ARGS__); } \
  SYSCALL(l##verb##xattr) { verb##_case(number, (long)"plain"); PATH_ERRORS(path, __VA_ARGS__); } \
  SYSCALL(f##verb##xattr) { verb##_case(number, plain(O_RDONLY)); FD_ERRORS(fd, __VA_ARGS__); }
THREE_FORMS(get, "user.a", buffer, 9)
THREE_FORMS(set, "user.a", "", 0, 0)
THREE_FORMS(list, buffer, 9)
THREE_FORMS(remove, "user.a")

SYSCALL(inotify_init) {
  int fd = CALL();
  CHECK(!closes_on_exec(fd) && !events_of(fd, 1)), OK(inotify_add_watch(fd, ".", IN_CREATE)), use_up_descriptors(), ERROR(EMFILE);
}
SYSCALL(inotify_init1) {
  int fd = CALL(IN_CLOEXEC | IN_NONBLOCK);
  CHECK(closes_on_exec(fd)), FAILS(read(fd, buffer, PAGE), EAGAIN), ERROR(EINVAL, 1);
}
SYSCALL(inotify_add_watch) {
  int fd = OK(inotify_init()), watch = CALL(fd, ".", IN_DELETE);
  struct inotify_event *event = (void *)buffer;
  PATH_ERRORS(fd, path, IN_CREATE);
  GIVES(watch, fd, ".", IN_CREATE | IN_MASK_ADD), OK(mkdir("new", 0700)), OK(read(fd, buffer, PAGE));
  CHECK(event->wd == watch && event->mask == (IN_CREATE | IN_ISDIR) && !strcmp(event->name, "new"));
  ERROR(EEXIST, fd, ".", IN_CREATE | IN_MASK_CREATE), ERROR(EINVAL, fd, ".", 0), ERROR(ENOTDIR, fd, "plain", IN_OPEN | IN_ONLYDIR);
  ERROR(EBADF, CLOSED, ".", IN_OPEN), ERROR(EINVAL, plain(O_RDONLY), ".", IN_OPEN);
}
SYSCALL(inotify_rm_watch) {
  int fd = OK(inotify_init()), watch = OK(inotify_add_watch(fd, "plain", IN_MODIFY));
  CALL(fd, watch), OK(read(fd, buffer, PAGE)), EQUAL(((struct inotify_event *)buffer)->mask, IN_IGNORED);
  ERROR(EINVAL, fd, watch), ERROR(EBADF, CLOSED, watch), ERROR(EINVAL, plain(O_RDONLY), watch);
}
