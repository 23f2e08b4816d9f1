#include "syscalls.h"
#include <sys/mount.h>

// Goes to namespaces of its own, with a tmpfs at `top` that holds `file`.
static void set_up(void) {
  enter_user_namespace(CLONE_NEWNS), OK(mount(0, "/", 0, MS_PRIVATE | MS_REC, 0));
  OK(mkdir("top", 0755)), OK(mkdir("place", 0755)), OK(mount("none", "top", "tmpfs", 0, 0)), close(file_with("top/file", ""));
}
// In a user namespace of its own, the case may search any directory of its own.
#define PATH_ERRORS_AS_ROOT(...) for (int i = 0; i < BAD_PATHS - 1; i++) { const char *path = bad_path(i); ERROR(path_errors[i], __VA_ARGS__); }
static int created(void) {
  int context = OK(fsopen("tmpfs", 0));
  return OK(fsconfig(context, FSCONFIG_CMD_CREATE, 0, 0, 0)), context;
}
static uint64_t id_of(const char *path) {
  struct statx status;
  return OK(statx(AT_FDCWD, path, 0, 0x4000, &status)), status.stx_mnt_id;
}

SYSCALL(mount) {
  ERROR(EPERM, "none", ".", "tmpfs", 0L, NULL), set_up();
  CALL("top", "place", NULL, MS_BIND, NULL), CALL(NULL, "place", NULL, MS_REMOUNT | MS_BIND | MS_RDONLY, NULL), FAILS(open("place/file", O_WRONLY), EROFS);
  OK(open("top/file", O_WRONLY)), ERROR(EBUSY, NULL, "top", NULL, MS_REMOUNT | MS_RDONLY, NULL);
  PATH_ERRORS_AS_ROOT("none", path, "tmpfs", 0L, NULL);
  ERROR(ENODEV, "none", "top", "no such thing", 0L, NULL), ERROR(ENOTDIR, "none", "plain", "tmpfs", 0L, NULL), ERROR(EINVAL, "none", "top", "tmpfs", 0L, "bad");
  ERROR(EINVAL, NULL, "closed", NULL, MS_SHARED, NULL), ERROR(EINVAL, NULL, "top", NULL, MS_SHARED | MS_SLAVE, NULL), ERROR(EINVAL, "closed", "top", NULL, MS_MOVE, NULL);
  OK(mkdir("top/inner", 0755)), ERROR(ELOOP, "top", "top/inner", NULL, MS_MOVE, NULL);
}
SYSCALL(umount2) {
  ERROR(EPERM, "/proc", 0), set_up();
  PATH_ERRORS_AS_ROOT(path, 0);
  ERROR(EINVAL, "place", 0), ERROR(EINVAL, "top", BAD_FLAG), ERROR(EINVAL, "/proc", MNT_DETACH);
  int file = OK(open("top/file", O_WRONLY));
  ERROR(EBUSY, "top", 0), CALL("top", MNT_DETACH), FAILS(access("top/file", F_OK), ENOENT), OK(write(file, "x", 1));
}
SYSCALL(pivot_root) {
  ERROR(EPERM, ".", "."), set_up(), OK(mkdir("top/old", 0755));
  PATH_ERRORS_AS_ROOT(path, "top/old");
  ERROR(ENOTDIR, "top", "top/file"), ERROR(EBUSY, "top", "/"), ERROR(EINVAL, "top/old", "top/old");
  CALL("top", "top/old"), OK(access("/file", F_OK)), OK(access("/old/proc", F_OK));
}
SYSCALL(fsopen) {
  ERROR(EPERM, "tmpfs", 0), set_up(), CHECK(closes_on_exec(CALL("tmpfs", FSOPEN_CLOEXEC)));
  ERROR(ENODEV, "no such thing", 0), ERROR(EINVAL, "tmpfs", 2), ERROR(EFAULT, BAD, 0), use_up_descriptors(), ERROR(EMFILE, "tmpfs", 0);
}
SYSCALL(fspick) {
  ERROR(EPERM, AT_FDCWD, "/", 0), set_up(), CHECK(closes_on_exec(CALL(open("top", O_PATH), "", FSPICK_CLOEXEC | FSPICK_EMPTY_PATH)));
  PATH_ERRORS_AS_ROOT(AT_FDCWD, path, 0);
  ERROR(EINVAL, AT_FDCWD, "place", 0), ERROR(EINVAL, AT_FDCWD, "top", BAD_FLAG), ERROR(EBADF, CLOSED, "top", 0);
}
SYSCALL(fsconfig) {
  set_up();
  int context = OK(fsopen("tmpfs", 0));
  ERROR(EBADF, CLOSED, FSCONFIG_SET_FLAG, "ro", NULL, 0), ERROR(EINVAL, plain(O_RDONLY), FSCONFIG_SET_FLAG, "ro", NULL, 0);
  ERROR(EINVAL, context, FSCONFIG_SET_FLAG, "bad", NULL, 0), ERROR(EINVAL, context, FSCONFIG_SET_STRING, "mode", NULL, 0);
  ERROR(EFAULT, context, FSCONFIG_SET_FLAG, BAD, NULL, 0), ERROR(EOPNOTSUPP, context, 99, NULL, NULL, 0), ERROR(EBUSY, context, FSCONFIG_CMD_RECONFIGURE, NULL, NULL, 0);
  CALL(context, FSCONFIG_SET_FLAG, "ro", NULL, 0), CALL(context, FSCONFIG_CMD_CREATE, NULL, NULL, 0), ERROR(EBUSY, context, FSCONFIG_SET_FLAG, "rw", NULL, 0);
  FAILS(mkdirat(OK(fsmount(context, 0, 0)), "new", 0755), EROFS);
}
SYSCALL(fsmount) {
  ERROR(EPERM, CLOSED, 0, 0), set_up();
  int context = created();
  ERROR(EINVAL, context, BAD_FLAG, 0), ERROR(EINVAL, context, 0, BAD_FLAG), ERROR(EBADF, CLOSED, 0, 0), ERROR(EINVAL, plain(O_RDONLY), 0, 0);
  FAILS(mkdirat(CALL(context, 0, MOUNT_ATTR_RDONLY), "new", 0755), EROFS), ERROR(EBUSY, context, 0, 0);
}
SYSCALL(open_tree) {
  CHECK(fcntl(CALL(AT_FDCWD, "plain", 0), F_GETFL) & O_PATH), ERROR(EPERM, AT_FDCWD, ".", OPEN_TREE_CLONE), ERROR(EINVAL, AT_FDCWD, ".", BAD_FLAG);
  AT_ERRORS(at, path, 0);
  set_up(), OK(faccessat(CALL(AT_FDCWD, "top", OPEN_TREE_CLONE), "../file", F_OK, 0));
  OK(mount(0, "top", 0, MS_UNBINDABLE, 0)), ERROR(EINVAL, AT_FDCWD, "top", OPEN_TREE_CLONE);
}
SYSCALL(move_mount) {
  ERROR(EPERM, AT_FDCWD, "/proc", AT_FDCWD, ".", 0), set_up();
  PATH_ERRORS_AS_ROOT(AT_FDCWD, path, AT_FDCWD, "place", 0);
  ERROR(EINVAL, AT_FDCWD, "place", AT_FDCWD, "top", 0), ERROR(EINVAL, AT_FDCWD, "top", AT_FDCWD, "plain", 0), ERROR(EINVAL, AT_FDCWD, "top", AT_FDCWD, "place", BAD_FLAG);
  CALL(AT_FDCWD, "top", AT_FDCWD, "place", 0), CHECK(!access("place/file", F_OK) && access("top/file", F_OK));
}
SYSCALL(mount_setattr) {
  struct mount_attr change[2] = {{MOUNT_ATTR_RDONLY}, {1}};
  ERROR(EPERM, AT_FDCWD, "/", 0, change, sizeof *change), set_up();
  PATH_ERRORS_AS_ROOT(AT_FDCWD, path, 0, change, sizeof *change);
  ERROR(EINVAL, AT_FDCWD, "top", BAD_FLAG, change, sizeof *change), ERROR(EINVAL, AT_FDCWD, "top", 0, change, 8L), ERROR(E2BIG, AT_FDCWD, "top", 0, change, sizeof change);
  CALL(AT_FDCWD, "top", 0, change, sizeof *change), FAILS(unlink("top/file"), EROFS);
}
SYSCALL(statmount) {
  uint64_t request[] = {24, id_of("/proc"), 32};
  CALL(request, buffer, sizeof buffer, 0), CHECK(!strcmp(buffer + 512 + *(uint32_t *)(buffer + 36), "proc"));
  ERROR(EOVERFLOW, request, buffer, 512L, 0), ERROR(EINVAL, request, buffer, sizeof buffer, BAD_FLAG), ERROR(EFAULT, request, BAD, sizeof buffer, 0);
  request[1] = -2, ERROR(ENOENT, request, buffer, sizeof buffer, 0), request[1] = 1, ERROR(EINVAL, request, buffer, sizeof buffer, 0);
}
SYSCALL(listmount) {
  uint64_t request[] = {24, -1, 0}, proc = id_of("/proc");
  CHECK(memmem(buffer, CALL(request, buffer, sizeof buffer / 8, 0) * 8, &proc, sizeof proc));
  ERROR(EINVAL, request, buffer, 1L, BAD_FLAG), ERROR(EFAULT, BAD, buffer, 1L, 0), ERROR(EFAULT, request, BAD, 1L, 0), ERROR(EOVERFLOW, request, buffer, 1L << 20, 0);
}
