// POSIX ACLs, attribute flags and file capabilities. Each test has a tmpfs of its own, which goes when it ends.
#include "check.h"
#include <grp.h>
#include <linux/capability.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/xattr.h>

#define ACCESS "system.posix_acl_access"
#define DEFAULT "system.posix_acl_default"
#define CAPS "security.capability"
enum { OWNER = 1, USER = 2, OWNING_GROUP = 4, GROUP = 8, MASK = 0x10, OTHER = 0x20 };
enum { SYNC = 8, IMMUTABLE = 0x10, APPEND = 0x20, NODUMP = 0x40, NOATIME = 0x80 };
#define GETFLAGS _IOR('f', 1, long)
#define SETFLAGS _IOW('f', 2, long)
#define FSGETXATTR _IOR('X', 31, uint32_t[7])
#define FSSETXATTR _IOW('X', 32, uint32_t[7])

struct entry { uint16_t tag, rights; uint32_t id; };
struct acl { uint32_t version; struct entry entries[8]; };
#define ACL(...) &(struct acl){2, {__VA_ARGS__}}, 4 + sizeof((struct entry[]){__VA_ARGS__})
#define SET(path, name, ...) setxattr(path, name, ACL(__VA_ARGS__), 0)

static void enter_tmpfs(int as_real_root) {
  if (as_real_root && (geteuid() || unshare(CLONE_NEWNS))) SKIP("it needs root");
  if (!as_real_root) enter_user_namespace(CLONE_NEWNS);
  OK(mount(0, "/", 0, MS_REC | MS_PRIVATE, 0)), OK(mkdir("own", 0755)), OK(mount("", "own", "tmpfs", 0, "mode=755")), OK(chdir("own"));
  umask(022);
}

static int mode_of(const char *path) {
  struct stat status;
  return OK(lstat(path, &status)), status.st_mode & 07777;
}

static void expect_acl(const char *path, const char *name, struct acl *wanted, size_t size) {
  struct acl found;
  EQUAL(getxattr(path, name, &found, sizeof found), size);
  for (size_t i = 0; i < size / 8; i++) {
    struct entry *a = &found.entries[i], *b = &wanted->entries[i];
    EQUAL(a->tag, b->tag), EQUAL(a->rights, b->rights), EQUAL(a->id, b->tag & (USER | GROUP) ? b->id : -1U);
  }
}

static void become(uid_t uid, gid_t gid, gid_t other) { OK(setgroups(1, &other)), OK(setgid(gid)), OK(setuid(uid)); }
#define AS(uid, gid, other, ...) EQUAL(reap(CHILD(become(uid, gid, other); __VA_ARGS__)), 0)

TEST(an_acl_and_the_mode_follow_each_other) {
  char names[64];
  enter_tmpfs(0), file_with("file", "");
  FAILS(getxattr("file", ACCESS, 0, 0), ENODATA), OK(removexattr("file", ACCESS));
  OK(SET("file", ACCESS, {OWNER, 6}, {USER, 7, 0}, {OWNING_GROUP, 4}, {MASK, 5}, {OTHER, 1}));
  EQUAL(mode_of("file"), 0651);
  CHECK(listxattr("file", names, sizeof names) > 0 && memmem(names, sizeof names, ACCESS, sizeof ACCESS));
  OK(chmod("file", 0720));
  expect_acl("file", ACCESS, ACL({OWNER, 7}, {USER, 7, 0}, {OWNING_GROUP, 4}, {MASK, 2}, {OTHER, 0}));
  OK(SET("file", ACCESS, {OWNER, 4}, {OWNING_GROUP, 5}, {OTHER, 6}));
  EQUAL(mode_of("file"), 0456), FAILS(getxattr("file", ACCESS, 0, 0), ENODATA);
  OK(SET("file", ACCESS, {OWNER, 6}, {OWNING_GROUP, 0}, {MASK, 7}, {OTHER, 0})), OK(removexattr("file", ACCESS));
  EQUAL(mode_of("file"), 0670), FAILS(getxattr("file", ACCESS, 0, 0), ENODATA);
}

TEST(a_bad_acl_is_refused) {
  enter_tmpfs(0), file_with("file", ""), OK(symlink("file", "link"));
  FAILS(SET("file", ACCESS, {OWNER, 6}, {OTHER, 4}), EINVAL);
  FAILS(SET("file", ACCESS, {OWNING_GROUP, 4}, {OWNER, 6}, {OTHER, 4}), EINVAL);
  FAILS(SET("file", ACCESS, {OWNER, 8}, {OWNING_GROUP, 4}, {OTHER, 4}), EINVAL);
  FAILS(SET("file", ACCESS, {OWNER, 6}, {OWNING_GROUP, 4}, {3, 4}, {OTHER, 4}), EINVAL);
  FAILS(SET("file", ACCESS, {OWNER, 6}, {USER, 4, 0}, {OWNING_GROUP, 4}, {OTHER, 4}), EINVAL);
  // This namespace has no such user.
  FAILS(SET("file", ACCESS, {OWNER, 6}, {USER, 4, 1}, {OWNING_GROUP, 4}, {MASK, 4}, {OTHER, 4}), EINVAL);
  FAILS(setxattr("file", ACCESS, "\2\0\0\0\1", 5, 0), EINVAL), FAILS(setxattr("file", ACCESS, "\1\0\0\0", 4, 0), EOPNOTSUPP);
  FAILS(SET("file", DEFAULT, {OWNER, 6}, {OWNING_GROUP, 4}, {OTHER, 4}), EACCES), OK(removexattr("file", DEFAULT));
  FAILS(lsetxattr("link", ACCESS, ACL({OWNER, 6}, {OWNING_GROUP, 4}, {OTHER, 4}), 0), EOPNOTSUPP);
  FAILS(getxattr("file", "system.other", 0, 0), EOPNOTSUPP), FAILS(getxattr("/proc/self/stat", ACCESS, 0, 0), EOPNOTSUPP);
}

TEST(a_default_acl_is_inherited_and_replaces_the_umask) {
  enter_tmpfs(0), umask(077);
  OK(SET(".", DEFAULT, {OWNER, 7}, {OWNING_GROUP, 5}, {GROUP, 7, 0}, {MASK, 7}, {OTHER, 4}));
  OK(open("file", O_CREAT, 0646)), OK(mkdir("inner", 0777)), OK(mkfifo("inner/fifo", 0666)), OK(symlink("file", "link"));
  EQUAL(mode_of("file"), 0644), EQUAL(mode_of("inner"), 0774), EQUAL(mode_of("inner/fifo"), 0664), EQUAL(mode_of("link"), 0777);
  expect_acl("file", ACCESS, ACL({OWNER, 6}, {OWNING_GROUP, 5}, {GROUP, 7, 0}, {MASK, 4}, {OTHER, 4}));
  expect_acl("inner", DEFAULT, ACL({OWNER, 7}, {OWNING_GROUP, 5}, {GROUP, 7, 0}, {MASK, 7}, {OTHER, 4}));
  FAILS(getxattr("file", DEFAULT, 0, 0), ENODATA), EQUAL(fgetxattr(OK(open(".", O_TMPFILE | O_RDWR, 0600)), ACCESS, 0, 0), 44);
  OK(SET(".", DEFAULT, {OWNER, 6}, {OWNING_GROUP, 6}, {OTHER, 0})), OK(open("plain", O_CREAT, 0777));
  EQUAL(mode_of("plain"), 0660), FAILS(getxattr("plain", ACCESS, 0, 0), ENODATA);
  OK(removexattr(".", DEFAULT)), OK(open("private", O_CREAT, 0666)), EQUAL(mode_of("private"), 0600);
}

TEST(an_acl_grants_and_denies) {
  enter_tmpfs(1), file_with("file", ""), OK(mkdir("closed", 0700)), file_with("closed/inner", "");
  OK(SET("file", ACCESS, {OWNER, 6}, {USER, 7, 10}, {USER, 0, 11}, {OWNING_GROUP, 0}, {GROUP, 4, 20}, {GROUP, 2, 21}, {MASK, 6}, {OTHER, 4}));
  OK(SET("closed", ACCESS, {OWNER, 7}, {USER, 1, 10}, {OWNING_GROUP, 0}, {MASK, 1}, {OTHER, 0}));
  AS(10, 9, 9, OK(open("file", O_RDWR)), FAILS(access("file", X_OK), EACCES), FAILS(removexattr("file", ACCESS), EPERM),
     OK(open("closed/inner", O_RDONLY)), FAILS(open("closed", O_RDONLY), EACCES));
  AS(11, 20, 20, FAILS(open("file", O_RDONLY), EACCES), FAILS(open("closed/inner", O_RDONLY), EACCES));
  // The rights of two groups do not add up, and a member of any group is not among the others.
  AS(12, 20, 21, OK(open("file", O_RDONLY)), OK(open("file", O_WRONLY)), FAILS(open("file", O_RDWR), EACCES));
  AS(12, 0, 0, FAILS(open("file", O_RDONLY), EACCES));
  AS(12, 9, 9, OK(open("file", O_RDONLY)), FAILS(open("file", O_WRONLY), EACCES));
  OK(chmod("file", 0644));
  AS(10, 9, 9, OK(open("file", O_RDONLY)), FAILS(open("file", O_WRONLY), EACCES));
  AS(10, 9, 9, {
    struct acl seen;
    // As a program that the user had started would be.
    OK(prctl(PR_SET_DUMPABLE, 1)), enter_user_namespace(0), OK(getxattr("file", ACCESS, &seen, sizeof seen));
    EQUAL(seen.entries[1].id, 0), EQUAL(seen.entries[2].id, -1U);
  });
  OK(chown("file", 10, 20)), OK(chmod("file", 02664));
  AS(10, 9, 9, OK(SET("file", ACCESS, {OWNER, 6}, {OWNING_GROUP, 4}, {OTHER, 0})), EQUAL(mode_of("file"), 0640));
}

static int set_flags(int fd, int flags) { return ioctl(fd, SETFLAGS, &flags); }

static int flags_of(const char *path) {
  int flags;
  return OK(ioctl(OK(open(path, O_RDONLY)), GETFLAGS, &flags)), flags;
}

TEST(attribute_flags_are_stored_and_inherited) {
  struct statx status, later;
  uint32_t extended[7];
  int ends[2];
  enter_tmpfs(0), OK(pipe(ends));
  int top = OK(open(".", O_RDONLY));
  EQUAL(flags_of("."), 0), OK(set_flags(top, NODUMP | NOATIME));
  int fd = file_with("file", "text");
  EQUAL(flags_of("file"), NODUMP | NOATIME), OK(statx(AT_FDCWD, "file", 0, STATX_ATIME, &status));
  EQUAL(status.stx_attributes & status.stx_attributes_mask, STATX_ATTR_NODUMP);
  OK(futimens(fd, (struct timespec[]){{1}, {2}})), text_of("file"), OK(statx(AT_FDCWD, "file", 0, STATX_ATIME, &later));
  EQUAL(later.stx_atime.tv_sec, 1);
  OK(ioctl(fd, FSGETXATTR, extended)), EQUAL(extended[0], 0x80 | 0x40);
  extended[0] = 0x80, OK(ioctl(fd, FSSETXATTR, extended)), EQUAL(flags_of("file"), NODUMP);
  extended[3] = 1, CHECK(ioctl(fd, FSSETXATTR, extended) == -1);
  FAILS(set_flags(fd, SYNC), EOPNOTSUPP), FAILS(set_flags(ends[0], 0), ENOTTY), FAILS(ioctl(fd, GETFLAGS, 8), EFAULT);
  // Root of a user namespace is not enough.
  FAILS(set_flags(fd, IMMUTABLE), EPERM), FAILS(set_flags(fd, APPEND), EPERM);
}

static void expect_protected(void) {
  FAILS(open("file", O_WRONLY), EPERM), FAILS(open("file", O_WRONLY | O_APPEND | O_TRUNC), EPERM), FAILS(truncate("file", 0), EPERM);
  FAILS(unlink("file"), EPERM), FAILS(rename("file", "new"), EPERM), FAILS(rename("other", "file"), EPERM), FAILS(link("file", "new"), EPERM);
  FAILS(chmod("file", 0), EPERM), FAILS(chown("file", 1, 1), EPERM), FAILS(utimes("file", (struct timeval[2]){}), EPERM);
  FAILS(setxattr("file", "trusted.a", "", 0, 0), EPERM), FAILS(removexattr("file", ACCESS), EPERM);
}

TEST(an_immutable_file_stops_even_root) {
  enter_tmpfs(1), file_with("other", ""), OK(mkdir("inner", 0777)), file_with("inner/old", "");
  int fd = file_with("file", "text");
  OK(chown("file", 10, 10)), OK(set_flags(fd, IMMUTABLE)), expect_protected();
  FAILS(open("file", O_WRONLY | O_APPEND), EPERM), FAILS(access("file", W_OK), EPERM), FAILS(utimes("file", 0), EPERM);
  FAILS(fallocate(fd, 0, 0, 9), EPERM), CHECK(!strcmp(text_of("file"), "text"));
  AS(10, 10, 10, FAILS(set_flags(fd, 0), EPERM));
  OK(set_flags(fd, 0));
  AS(11, 10, 10, FAILS(set_flags(fd, NODUMP), EPERM));
  OK(unlink("file")), OK(set_flags(OK(open("inner", O_RDONLY)), IMMUTABLE));
  FAILS(mkdir("inner/new", 0), EPERM), FAILS(unlink("inner/old"), EPERM), OK(open("inner/old", O_WRONLY));
}

TEST(an_append_only_file_only_grows) {
  enter_tmpfs(1), file_with("other", ""), OK(mkdir("inner", 0777));
  OK(set_flags(file_with("file", "one"), APPEND)), expect_protected(), OK(utimes("file", 0));
  int fd = OK(open("file", O_RDWR | O_APPEND));
  OK(pwrite(fd, "two", 3, 0)), CHECK(!strcmp(text_of("file"), "onetwo"));
  FAILS(fcntl(fd, F_SETFL, 0), EPERM), FAILS(ftruncate(fd, 0), EPERM), FAILS(mmap(0, 1, PROT_READ, MAP_SHARED, fd, 0), EACCES);
  FAILS(fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 1), EPERM), OK(fallocate(fd, FALLOC_FL_KEEP_SIZE, 0, 9));
  OK(set_flags(OK(open("inner", O_RDONLY)), APPEND)), file_with("inner/new", "");
  FAILS(unlink("inner/new"), EPERM), EQUAL(flags_of("inner/new"), 0);
}

TEST(root_of_a_user_namespace_sets_capabilities_for_it) {
  uint32_t given[5] = {VFS_CAP_REVISION_2 | 1, 1 << CAP_NET_RAW}, foreign[6] = {VFS_CAP_REVISION_3, 1, [5] = 1}, found[6];
  enter_tmpfs(0);
  int fd = file_with("file", "");
  OK(fsetxattr(fd, CAPS, given, sizeof given, 0));
  EQUAL(fgetxattr(fd, CAPS, found, sizeof found), sizeof given), CHECK(!memcmp(found, given, sizeof given));
  FAILS(fsetxattr(fd, CAPS, foreign, sizeof foreign, 0), EINVAL), FAILS(fsetxattr(fd, CAPS, given, 12, 0), EINVAL);
  OK(write(fd, "x", 1)), FAILS(fgetxattr(fd, CAPS, 0, 0), ENODATA);
}

TEST(capabilities_from_a_user_namespace_name_its_root) {
  uint32_t given[5] = {VFS_CAP_REVISION_2, 1 << CAP_NET_RAW}, found[6];
  enter_tmpfs(1), file_with("file", ""), OK(chown("file", 10, 10));
  AS(10, 10, 10, FAILS(setxattr("file", CAPS, given, sizeof given, 0), EPERM),
     OK(prctl(PR_SET_DUMPABLE, 1)), enter_user_namespace(0), OK(setxattr("file", CAPS, given, sizeof given, 0)));
  EQUAL(getxattr("file", CAPS, found, sizeof found), sizeof found), EQUAL(found[0], VFS_CAP_REVISION_3), EQUAL(found[5], 10);
  AS(11, 11, 11, OK(prctl(PR_SET_DUMPABLE, 1)), enter_user_namespace(0), FAILS(getxattr("file", CAPS, found, sizeof found), EOVERFLOW));
}
