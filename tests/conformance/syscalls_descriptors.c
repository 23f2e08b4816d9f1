#include "syscalls.h"
#include <linux/openat2.h>
#include <sys/file.h>

SYSCALL(open) {
  expect_read(CALL("plain", O_RDONLY), "hello");
  CHECK(closes_on_exec(CALL("new", O_CREAT | O_WRONLY | O_CLOEXEC, 0466)) && status_of("new").st_mode == (S_IFREG | 0444));
  CALL("plain", O_WRONLY | O_TRUNC), EQUAL(status_of("plain").st_size, 0);
  PATH_ERRORS(path, O_RDONLY);
  ERROR(EEXIST, "plain", O_CREAT | O_EXCL, 0), ERROR(EISDIR, ".", O_WRONLY), ERROR(ENOTDIR, "plain", O_DIRECTORY);
  ERROR(EACCES, "new", O_WRONLY), ERROR(ENOENT, "", O_RDONLY), ERROR(EINVAL, ".", O_TMPFILE | O_RDONLY, 0);
  OK(symlink("plain", "link")), ERROR(ELOOP, "link", O_NOFOLLOW);
  OK(mkfifo("fifo", 0600)), ERROR(ENXIO, "fifo", O_WRONLY | O_NONBLOCK);
  interrupt_waits(), ERROR(EINTR, "fifo", O_RDONLY);
  use_up_descriptors(), ERROR(EMFILE, "plain", O_RDONLY);
}
SYSCALL(openat) {
  int here = OK(open(".", O_PATH));
  AT_ERRORS(at, path, O_RDONLY);
  OK(chdir("/")), expect_read(CALL(here, "plain", O_RDONLY), "hello"), CALL(CLOSED, "/", O_RDONLY);
}
SYSCALL(openat2) {
  struct open_how how[2] = {{O_RDONLY}};
  expect_read(CALL(AT_FDCWD, "plain", how, sizeof how), "hello"), OK(symlink("/plain", "link"));
  AT_ERRORS(at, path, how, sizeof *how);
  ERROR(EINVAL, AT_FDCWD, "plain", how, 8L), ERROR(EFAULT, AT_FDCWD, "plain", BAD, sizeof how);
  how->resolve = RESOLVE_IN_ROOT, expect_read(CALL(AT_FDCWD, "link", how, sizeof how), "hello");
  how->resolve = RESOLVE_BENEATH, ERROR(EXDEV, AT_FDCWD, "..", how, sizeof how);
  how->resolve = RESOLVE_NO_SYMLINKS, ERROR(ELOOP, AT_FDCWD, "link", how, sizeof how);
  how->resolve = RESOLVE_NO_XDEV, ERROR(EXDEV, AT_FDCWD, "/proc/self", how, sizeof how);
  how->mode = 0600, ERROR(EINVAL, AT_FDCWD, "plain", how, sizeof how);
  how[1].flags = 1, ERROR(E2BIG, AT_FDCWD, "plain", how, sizeof how);
}
SYSCALL(creat) {
  EQUAL(fcntl(CALL("plain", 0600), F_GETFL) & O_ACCMODE, O_WRONLY), EQUAL(status_of("plain").st_size, 0);
  CALL("new", 0666), EQUAL(status_of("new").st_mode, S_IFREG | 0644);
  PATH_ERRORS(path, 0600);
  ERROR(EISDIR, ".", 0600);
}
SYSCALL(name_to_handle_at) {
  struct file_handle *handle = (void *)buffer;
  int memory = OK(memfd_create("", 0)), mount;
  ERROR(EOVERFLOW, memory, "", handle, &mount, AT_EMPTY_PATH), CHECK(handle->handle_bytes > 0);
  CALL(memory, "", handle, &mount, AT_EMPTY_PATH);
  AT_ERRORS(at, path, handle, &mount, 0);
  ERROR(EINVAL, memory, "", handle, &mount, BAD_FLAG);
  handle->handle_bytes = MAX_HANDLE_SZ + 1, ERROR(EINVAL, memory, "", handle, &mount, AT_EMPTY_PATH);
}
SYSCALL(memfd_create) {
  int fd = CALL("name", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  CHECK(closes_on_exec(fd) && write(fd, "x", 1) == 1), OK(fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE)), FAILS(write(fd, "x", 1), EPERM);
  EQUAL(fcntl(CALL("", 0), F_GET_SEALS), F_SEAL_SEAL);
  ERROR(EINVAL, "name", 0x100), ERROR(EFAULT, BAD, 0), ERROR(EINVAL, memset(buffer, 'x', 250), 0);
  use_up_descriptors(), ERROR(EMFILE, "name", 0);
}
SYSCALL(close) {
  int ends[2];
  OK(pipe(ends)), CALL(ends[1]), EQUAL(read(ends[0], buffer, 1), 0);
  ERROR(EBADF, ends[1]), ERROR(EBADF, -1);
}
SYSCALL(close_range) {
  for (int fd = 50; fd < 54; fd++) OK(dup2(plain(O_RDONLY), fd));
  CALL(51, 52, 0), FAILS(fcntl(51, F_GETFD), EBADF), FAILS(fcntl(52, F_GETFD), EBADF);
  CALL(53, ~0u, CLOSE_RANGE_CLOEXEC), CHECK(closes_on_exec(53) && !closes_on_exec(50));
  ERROR(EINVAL, 51, 50, 0), ERROR(EINVAL, 50, 51, BAD_FLAG);
}
SYSCALL(dup) {
  int lowest = plain(O_RDONLY), fd = plain(O_RDONLY | O_CLOEXEC);
  close(lowest), GIVES(lowest, fd), OK(lseek(fd, 3, SEEK_SET)), expect_read(lowest, "lo"), CHECK(!closes_on_exec(lowest));
  ERROR(EBADF, CLOSED), use_up_descriptors(), ERROR(EMFILE, fd);
}
SYSCALL(dup2) {
  int fd = plain(O_RDONLY | O_CLOEXEC), old = pipe_end(0, "old");
  GIVES(old, fd, old), expect_read(old, "hello"), GIVES(fd, fd, fd), CHECK(closes_on_exec(fd) && !closes_on_exec(old));
  ERROR(EBADF, CLOSED, fd), ERROR(EBADF, CLOSED, CLOSED), ERROR(EBADF, fd, -1), use_up_descriptors(), ERROR(EBADF, fd, 50);
}
SYSCALL(dup3) {
  int fd = plain(O_RDONLY);
  GIVES(50, fd, 50, O_CLOEXEC), CHECK(closes_on_exec(50)), expect_read(50, "hello");
  ERROR(EINVAL, fd, fd, 0), ERROR(EINVAL, fd, 50, O_NONBLOCK), ERROR(EBADF, CLOSED, 50, 0);
}
SYSCALL(fcntl) {
  int fd = plain(O_RDWR), other = plain(O_RDONLY), end = pipe_end(1, "");
  struct flock lock = {F_WRLCK, SEEK_SET, 1, 2}, found = {F_RDLCK};
  GIVES(50, fd, F_DUPFD, 50), GIVES(51, fd, F_DUPFD_CLOEXEC, 50), GIVES(FD_CLOEXEC, 51, F_GETFD), CALL(51, F_SETFD, 0), GIVES(0, 51, F_GETFD);
  CALL(fd, F_SETFL, O_APPEND | O_WRONLY), EQUAL(CALL(50, F_GETFL) & (O_APPEND | O_ACCMODE), O_APPEND | O_RDWR);
  CALL(fd, F_SETOWN, getpid()), GIVES(getpid(), fd, F_GETOWN), CALL(fd, F_SETSIG, SIGUSR1), GIVES(SIGUSR1, fd, F_GETSIG);
  GIVES(2 * PAGE, end, F_SETPIPE_SZ, PAGE + 1), GIVES(2 * PAGE, end, F_GETPIPE_SZ);
  CALL(fd, F_SETLK, &lock), CALL(other, F_OFD_GETLK, &found), CHECK(found.l_type == F_WRLCK && found.l_len == 2 && found.l_pid == getpid());
  ERROR(EAGAIN, other, F_OFD_SETLK, &(struct flock){F_RDLCK}), ERROR(EBADF, other, F_SETLK, &lock), ERROR(EFAULT, fd, F_SETLK, BAD);
  ERROR(EINVAL, fd, F_SETLK, &(struct flock){F_RDLCK, SEEK_SET, -1}), ERROR(EINVAL, fd, F_OFD_SETLK, &(struct flock){.l_pid = 1});
  ERROR(EINVAL, fd, 9999), ERROR(EINVAL, fd, F_DUPFD, -1), ERROR(EINVAL, fd, F_SETSIG, 999), ERROR(EBADF, fd, F_GETPIPE_SZ);
  ERROR(EBADF, CLOSED, F_GETFD), ERROR(ENOTDIR, fd, F_NOTIFY, DN_CREATE), ERROR(EPERM, end, F_SETPIPE_SZ, 1 << 30);
  OK(write(end, buffer, PAGE + 1)), ERROR(EBUSY, end, F_SETPIPE_SZ, PAGE);
  interrupt_waits(), ERROR(EINTR, other, F_OFD_SETLKW, &(struct flock){F_RDLCK});
}
SYSCALL(ioctl) {
  int end = pipe_end(0, "abc"), count;
  CALL(end, FIONREAD, &count), EQUAL(count, 3), CALL(end, FIOCLEX), CHECK(closes_on_exec(end));
  CALL(end, FIONBIO, &count), CHECK(fcntl(end, F_GETFL) & O_NONBLOCK);
  FD_ERRORS(fd, FIONREAD, &count);
  ERROR(EFAULT, end, FIONREAD, BAD), ERROR(ENOTTY, plain(O_RDONLY), TCGETS, buffer);
}
SYSCALL(flock) {
  int first = plain(O_RDONLY), second = plain(O_RDONLY);
  CALL(first, LOCK_SH), CALL(second, LOCK_SH), ERROR(EWOULDBLOCK, second, LOCK_EX | LOCK_NB);
  CALL(first, LOCK_UN), CALL(second, LOCK_EX | LOCK_NB);
  FD_ERRORS(fd, LOCK_SH);
  ERROR(EINVAL, first, LOCK_NB), interrupt_waits(), ERROR(EINTR, first, LOCK_SH);
}
