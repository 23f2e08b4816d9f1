#include "syscalls.h"
#include <dirent.h>
#include <sys/sysmacros.h>

#define EXISTS(path) !faccessat(AT_FDCWD, path, F_OK, AT_SYMLINK_NOFOLLOW)

static int directory(const char *path) { return OK(mkdir(path, 0755)), OK(open(path, O_RDONLY)); }
static void make_full(void) { directory("full"), close(file_with("full/file", "")); }

static void list_case(long number, int name_offset) {
  int listed = directory("listed"), found = 0;
  close(file_with("listed/file", "")), ERROR(EINVAL, listed, buffer, 8), ERROR(EFAULT, listed, BAD, PAGE);
  for (char *next = buffer, *end = buffer + CALL(listed, buffer, PAGE); next < end; next += *(uint16_t *)(next + 16)) {
    int type = next[name_offset == 19 ? 18 : *(uint16_t *)(next + 16) - 1], is_file = !strcmp(next + name_offset, "file");
    CHECK(is_file ? type == DT_REG && *(uint64_t *)next == status_of("listed/file").st_ino : type == DT_DIR), found++;
  }
  EQUAL(found, 3), GIVES(0, listed, buffer, PAGE), ERROR(ENOTDIR, plain(O_RDONLY), buffer, PAGE);
  FD_ERRORS(fd, buffer, PAGE);
  int gone = directory("gone");
  OK(rmdir("gone")), ERROR(ENOENT, gone, buffer, PAGE);
}
SYSCALL(getdents) { list_case(number, 18); }
SYSCALL(getdents64) { list_case(number, 19); }
SYSCALL(getcwd) {
  OK(fchdir(directory("inner")));
  long length = CALL(buffer, sizeof buffer);
  CHECK(length == strlen(buffer) + 1 && !strcmp(strrchr(buffer, '/'), "/inner"));
  ERROR(ERANGE, buffer, length - 1), ERROR(EFAULT, BAD, PAGE), OK(rmdir("../inner")), ERROR(ENOENT, buffer, PAGE);
}
SYSCALL(chdir) {
  PATH_ERRORS(path);
  ERROR(ENOTDIR, "plain"), ERROR(EACCES, "closed"), directory("inner"), CALL("inner"), CHECK(EXISTS("../plain") && !EXISTS("plain"));
}
SYSCALL(fchdir) {
  ERROR(EBADF, CLOSED), ERROR(ENOTDIR, plain(O_RDONLY)), OK(mkdir("closed", 0600)), ERROR(EACCES, open("closed", O_RDONLY));
  CALL(directory("inner")), CHECK(EXISTS("../plain") && !EXISTS("plain"));
}
SYSCALL(chroot) {
  PATH_ERRORS(path);
  ERROR(EPERM, "."), enter_user_namespace(0), ERROR(ENOTDIR, "plain"), CALL("."), CHECK(EXISTS("/plain") && EXISTS("/../plain"));
}
SYSCALL(umask) { GIVES(022, 07027), close(creat("new", 0777)), EQUAL(status_of("new").st_mode, S_IFREG | 0750), GIVES(027, 0); }
SYSCALL(mkdir) {
  CALL("new/", 01577), EQUAL(status_of("new").st_mode, S_IFDIR | 01555);
  PATH_ERRORS(path, 0755);
  ERROR(EEXIST, "plain", 0755), ERROR(EEXIST, "loop", 0755), ERROR(EACCES, "new/inner", 0755);
}
SYSCALL(mkdirat) {
  CALL(directory("outer"), "new", 0700), EQUAL(status_of("outer/new").st_mode, S_IFDIR | 0700), ERROR(EEXIST, AT_FDCWD, ".", 0700);
  AT_ERRORS(at, path, 0755);
}
SYSCALL(mknod) {
  CALL("fifo", S_IFIFO | 0666, 0), CALL("file", 0600, 0), CALL("socket", S_IFSOCK | 0600, 0);
  CHECK(status_of("fifo").st_mode == (S_IFIFO | 0644) && S_ISREG(status_of("file").st_mode) && S_ISSOCK(status_of("socket").st_mode));
  PATH_ERRORS(path, S_IFIFO, 0);
  ERROR(EEXIST, "plain", S_IFIFO, 0), ERROR(EINVAL, "new", S_IFMT, 0), ERROR(EPERM, "new", S_IFDIR, 0), ERROR(EPERM, "new", S_IFCHR, makedev(1, 3));
}
SYSCALL(mknodat) {
  CALL(directory("outer"), "fifo", S_IFIFO | 0600, 0), EQUAL(status_of("outer/fifo").st_mode, S_IFIFO | 0600);
  AT_ERRORS(at, path, S_IFIFO, 0);
}
SYSCALL(link) {
  CALL("plain", "second"), CHECK(status_of("second").st_ino == status_of("plain").st_ino && status_of("plain").st_nlink == 2);
  PATH_ERRORS(path, "new");
  PATH_ERRORS("plain", path);
  ERROR(EEXIST, "plain", "second"), ERROR(EPERM, "closed", "new"), ERROR(EXDEV, "/dev/null", "new");
}
SYSCALL(linkat) {
  int outer = directory("outer");
  OK(symlink("plain", "link")), CALL(AT_FDCWD, "link", outer, "same", 0), CALL(AT_FDCWD, "link", outer, "followed", AT_SYMLINK_FOLLOW);
  CHECK(S_ISLNK(status_of("outer/same").st_mode) && S_ISREG(status_of("outer/followed").st_mode));
  AT_ERRORS(at, path, outer, "new", 0);
  AT_ERRORS(AT_FDCWD, "plain", at, path, 0);
  ERROR(EINVAL, AT_FDCWD, "plain", outer, "new", BAD_FLAG);
}
SYSCALL(symlink) {
  CALL("plain", "link"), CALL("nowhere", "dangling"), CHECK(!strcmp(text_of("link"), "hello") && status_of("dangling").st_size == 7);
  PATH_ERRORS("target", path);
  ERROR(EEXIST, "target", "dangling"), ERROR(ENOENT, "", "new"), ERROR(EFAULT, BAD, "new"), ERROR(ENAMETOOLONG, bad_path(3), "new");
}
SYSCALL(symlinkat) {
  CALL("../plain", directory("outer"), "link"), CHECK(!strcmp(text_of("outer/link"), "hello"));
  AT_ERRORS("target", at, path);
}
SYSCALL(unlink) {
  int file = plain(O_RDONLY);
  PATH_ERRORS(path);
  ERROR(EISDIR, "closed"), ERROR(ENOTDIR, "plain/"), CALL("loop"), CALL("plain"), CHECK(!EXISTS("plain")), expect_read(file, "hello");
  make_full(), OK(chmod("full", 0500)), ERROR(EACCES, "full/file"), OK(chmod("full", 0700));
}
SYSCALL(unlinkat) {
  AT_ERRORS(at, path, 0);
  make_full(), ERROR(EISDIR, AT_FDCWD, "full", 0), ERROR(ENOTDIR, AT_FDCWD, "plain", AT_REMOVEDIR), ERROR(EINVAL, AT_FDCWD, "plain", 1);
  CALL(open("full", O_PATH), "file", 0), CALL(AT_FDCWD, "full", AT_REMOVEDIR), CHECK(!EXISTS("full"));
}
SYSCALL(rmdir) {
  directory("empty"), ERROR(EINVAL, "empty/."), CALL("empty/"), CHECK(!EXISTS("empty"));
  PATH_ERRORS(path);
  make_full(), ERROR(ENOTEMPTY, "full"), ERROR(ENOTEMPTY, "full/.."), ERROR(ENOTDIR, "plain"), ERROR(EBUSY, "/");
}
SYSCALL(rename) {
  PATH_ERRORS(path, "new");
  PATH_ERRORS("plain", path);
  make_full(), directory("empty"), ERROR(EISDIR, "plain", "empty"), ERROR(ENOTDIR, "empty", "plain"), ERROR(ENOTEMPTY, "empty", "full");
  ERROR(EINVAL, "full", "full/inner"), ERROR(EBUSY, ".", "new"), ERROR(EXDEV, "plain", "/dev/new"), ERROR(ENOENT, "missing", "new");
  CALL("plain", "full/file"), CALL("full", "empty"), CHECK(!strcmp(text_of("empty/file"), "hello") && !EXISTS("plain") && !EXISTS("full"));
}
SYSCALL(renameat) {
  AT_ERRORS(at, path, AT_FDCWD, "new");
  AT_ERRORS(AT_FDCWD, "plain", at, path);
  CALL(AT_FDCWD, "plain", directory("outer"), "moved"), CHECK(EXISTS("outer/moved") && !EXISTS("plain"));
}
SYSCALL(renameat2) {
  AT_ERRORS(at, path, AT_FDCWD, "new", 0);
  directory("other"), ERROR(EEXIST, AT_FDCWD, "plain", AT_FDCWD, "loop", RENAME_NOREPLACE), ERROR(ENOENT, AT_FDCWD, "plain", AT_FDCWD, "new", RENAME_EXCHANGE);
  ERROR(EINVAL, AT_FDCWD, "plain", AT_FDCWD, "new", RENAME_NOREPLACE | RENAME_EXCHANGE), ERROR(EINVAL, AT_FDCWD, "plain", AT_FDCWD, "new", BAD_FLAG);
  CALL(AT_FDCWD, "plain", AT_FDCWD, "other", RENAME_EXCHANGE), CHECK(S_ISDIR(status_of("plain").st_mode) && !strcmp(text_of("other"), "hello"));
}
SYSCALL(readlink) {
  OK(symlink("target", "link")), GIVES(3, "link", buffer, 3), CHECK(!strcmp(buffer, "tar")), GIVES(6, "link", buffer, 99);
  PATH_ERRORS(path, buffer, 9);
  ERROR(EINVAL, "plain", buffer, 9), ERROR(EINVAL, "link", buffer, 0), ERROR(EFAULT, "link", BAD, 9);
}
SYSCALL(readlinkat) {
  OK(symlink("target", "link")), GIVES(6, open(".", O_PATH), "link", buffer, 9), GIVES(6, open("link", O_PATH | O_NOFOLLOW), "", buffer, 9);
  AT_ERRORS(at, path, buffer, 9);
}
