#include "check.h"
#include <sys/mount.h>
#include <sys/statvfs.h>

enum { STATMOUNT = 457, LISTMOUNT = 458, UNIQUE_ID = 0x4000, BASIC = 3, ROOT = 8, POINT = 16, TYPE = 32 };
struct request { uint32_t size, spare; uint64_t id, parameter; };
struct status {
  uint32_t size, options;
  uint64_t mask, device, magic;
  uint32_t super_flags, type;
  uint64_t id, parent, old_ids, attributes, propagation, peer_group, master, from;
  uint32_t root, point;
  uint64_t spare[50];
  char strings[2 * PAGE];
};

// Goes to an empty file system in namespaces of its own, with the mounts `tree` and `tree/leaf`.
static void set_up(void) {
  enter_user_namespace(CLONE_NEWNS);
  OK(mkdir("top", 0755)), OK(mount("none", "top", "tmpfs", 0, 0)), OK(chdir("top")), OK(mount(0, ".", 0, MS_PRIVATE, 0));
  OK(mkdir("tree", 0755)), OK(mount("none", "tree", "tmpfs", 0, 0)), OK(mkdir("place", 0755));
  OK(mkdir("tree/leaf", 0755)), OK(mount("none", "tree/leaf", "tmpfs", 0, 0)), close(file_with("tree/leaf/file", "leaf"));
}
static int attach(int tree, const char *path) { return move_mount(tree, "", AT_FDCWD, path, MOVE_MOUNT_F_EMPTY_PATH); }
static int change(const char *path, int flags, struct mount_attr attributes) {
  return mount_setattr(AT_FDCWD, path, flags, &attributes, sizeof attributes);
}
static long flags_of(const char *path) {
  struct statvfs status;
  OK(statvfs(path, &status));
  return status.f_flag & (ST_RDONLY | ST_NOEXEC | ST_NOATIME | ST_RELATIME);
}
static uint64_t id_of(const char *path) {
  struct statx status;
  OK(statx(AT_FDCWD, path, 0, UNIQUE_ID, &status));
  if (!(status.stx_mask & UNIQUE_ID)) SKIP("this kernel has no unique ids of mounts");
  return status.stx_mnt_id;
}

TEST(a_file_system_is_made_in_steps) {
  set_up();
  struct statvfs space;
  int context = OK(fsopen("tmpfs", FSOPEN_CLOEXEC));
  FAILS(fsopen("no such thing", 0), ENODEV);
  FAILS(fsconfig(context, FSCONFIG_SET_STRING, "size", "large", 0), EINVAL);
  FAILS(fsconfig(context, FSCONFIG_SET_FLAG, "size", "1", 0), EINVAL);
  FAILS(fsconfig(context, 99, 0, 0, 0), EOPNOTSUPP);
  FAILS(fsmount(context, 0, 0), EINVAL);
  OK(fsconfig(context, FSCONFIG_SET_STRING, "size", "1m", 0)), OK(fsconfig(context, FSCONFIG_SET_STRING, "source", "mine", 0));
  OK(fsconfig(context, FSCONFIG_CMD_CREATE, 0, 0, 0));
  FAILS(fsconfig(context, FSCONFIG_CMD_CREATE, 0, 0, 0), EBUSY);
  int tree = OK(fsmount(context, FSMOUNT_CLOEXEC, MOUNT_ATTR_NOEXEC | MOUNT_ATTR_NOATIME));
  OK(mkdirat(tree, "early", 0755));
  CHECK(!strstr(text_of("/proc/self/mounts"), "mine "));
  OK(attach(tree, "place")), OK(statvfs("place/early", &space));
  CHECK(strstr(text_of("/proc/self/mounts"), "mine ") && space.f_blocks * space.f_bsize == 1 << 20);
  EQUAL(flags_of("place"), ST_NOEXEC | ST_NOATIME);
}

TEST(a_mounted_file_system_is_reconfigured) {
  set_up();
  struct statvfs space;
  FAILS(fspick(AT_FDCWD, "place", 0), EINVAL);
  int context = OK(fspick(AT_FDCWD, "tree", 0));
  FAILS(read(context, &space, sizeof space), ENODATA);
  OK(fsconfig(context, FSCONFIG_SET_STRING, "size", "2m", 0)), OK(fsconfig(context, FSCONFIG_SET_FLAG, "ro", 0, 0));
  OK(fsconfig(context, FSCONFIG_CMD_RECONFIGURE, 0, 0, 0)), OK(statvfs("tree", &space));
  EQUAL(space.f_blocks * space.f_bsize, 2 << 20);
  FAILS(mkdir("tree/new", 0755), EROFS);
}

TEST(a_tree_is_cloned_changed_and_then_attached) {
  set_up();
  FAILS(open_tree(AT_FDCWD, "tree", AT_RECURSIVE), EINVAL);
  FAILS(faccessat(OK(open_tree(AT_FDCWD, "tree", OPEN_TREE_CLONE)), "leaf/file", F_OK, 0), ENOENT);
  int tree = OK(open_tree(AT_FDCWD, "tree", OPEN_TREE_CLONE | AT_RECURSIVE));
  OK(mount_setattr(tree, "", AT_EMPTY_PATH | AT_RECURSIVE, &(struct mount_attr){MOUNT_ATTR_RDONLY}, sizeof(struct mount_attr)));
  OK(attach(tree, "place"));
  FAILS(open("place/leaf/file", O_WRONLY), EROFS);
  close(OK(open("tree/leaf/file", O_WRONLY)));
  OK(mkdir("other", 0755)), OK(move_mount(AT_FDCWD, "place", AT_FDCWD, "other", 0)), OK(access("other/leaf/file", F_OK));
  OK(umount2("other", MNT_DETACH));
  CHECK(attach(tree, "place") == -1 && (errno == EINVAL || errno == ENOENT));
}

TEST(the_flags_of_every_mount_change_or_of_none) {
  set_up();
  int writer = OK(open("tree/leaf/file", O_WRONLY));
  FAILS(change("tree", AT_RECURSIVE, (struct mount_attr){MOUNT_ATTR_RDONLY}), EBUSY);
  EQUAL(flags_of("tree"), ST_RELATIME);
  FAILS(change("place", 0, (struct mount_attr){MOUNT_ATTR_RDONLY}), EINVAL);
  FAILS(change("tree", 0, (struct mount_attr){MOUNT_ATTR_NOATIME}), EINVAL);
  FAILS(change("tree", 0, (struct mount_attr){.propagation = MS_SHARED | MS_SLAVE}), EINVAL);
  OK(change("tree", 0, (struct mount_attr){MOUNT_ATTR_RDONLY | MOUNT_ATTR_NOATIME, MOUNT_ATTR__ATIME})), close(writer);
  CHECK(flags_of("tree") == (ST_RDONLY | ST_NOATIME) && flags_of("tree/leaf") == ST_RELATIME);
}

TEST(an_inherited_mount_is_not_loosened_or_uncovered) {
  set_up();
  OK(change("tree", 0, (struct mount_attr){MOUNT_ATTR_RDONLY})), enter_user_namespace(CLONE_NEWNS);
  struct mount_attr writable = {.attr_clr = MOUNT_ATTR_RDONLY};
  FAILS(change("tree", 0, writable), EPERM);
  FAILS(open_tree(AT_FDCWD, "tree", OPEN_TREE_CLONE), EINVAL);
  int tree = OK(open_tree(AT_FDCWD, "tree", OPEN_TREE_CLONE | AT_RECURSIVE)), context = OK(fspick(AT_FDCWD, "tree", 0));
  FAILS(mount_setattr(tree, "", AT_EMPTY_PATH, &writable, sizeof writable), EPERM);
  FAILS(move_mount(tree, "leaf", AT_FDCWD, "place", 0), EINVAL);
  FAILS(move_mount(AT_FDCWD, "tree/leaf", AT_FDCWD, "place", 0), EINVAL);
  FAILS(fsconfig(context, FSCONFIG_CMD_RECONFIGURE, 0, 0, 0), EPERM);
}

TEST(an_inherited_mount_outlives_the_top_of_its_tree) {
  set_up();
  OK(mkdir("tree/leaf/cover", 0755)), close(file_with("tree/leaf/cover/hidden", ""));
  OK(mount("none", "tree/leaf/cover", "tmpfs", 0, 0)), enter_user_namespace(CLONE_NEWNS);
  int tree = OK(open_tree(AT_FDCWD, "tree", OPEN_TREE_CLONE | AT_RECURSIVE)), leaf = OK(openat(tree, "leaf", O_PATH));
  close(tree);
  FAILS(faccessat(leaf, "cover/hidden", F_OK, 0), ENOENT);
}

TEST(a_read_only_proc_gives_no_mount_that_could_be_made_writable) {
  enter_user_namespace(CLONE_NEWNS), OK(mount(0, "/", 0, MS_REC | MS_PRIVATE, 0));
  OK(change("/proc", 0, (struct mount_attr){MOUNT_ATTR_RDONLY})), OK(unshare(CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWPID));
  EQUAL(reap(CHILD(
    int context = OK(fsopen("proc", 0));
    OK(fsconfig(context, FSCONFIG_SET_FLAG, "ro", 0, 0)), OK(fsconfig(context, FSCONFIG_CMD_CREATE, 0, 0, 0));
    FAILS(fsmount(context, 0, MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV | MOUNT_ATTR_NOEXEC), EPERM))), 0);
}

TEST(mounts_are_listed_and_described) {
  set_up();
  static struct status status;
  uint64_t top = id_of("."), tree = id_of("tree"), leaf = id_of("tree/leaf"), ids[4];
  CHECK(syscall(LISTMOUNT, &(struct request){24, 0, top}, ids, 4, 0) == 2 && ids[0] == tree && ids[1] == leaf);
  CHECK(syscall(LISTMOUNT, &(struct request){24, 0, top, tree}, ids, 4, 0) == 1 && ids[0] == leaf);
  CHECK(syscall(LISTMOUNT, &(struct request){24, 0, top}, ids, 1, 1) == 1 && ids[0] == leaf);
  FAILS(syscall(LISTMOUNT, &(struct request){24, 0, -2}, ids, 4, 0), ENOENT);
  FAILS(syscall(LISTMOUNT, &(struct request){8, 0, top}, ids, 4, 0), EINVAL);

  OK(change("tree/leaf", 0, (struct mount_attr){MOUNT_ATTR_NODEV, 0, MS_SHARED}));
  struct request request = {24, 0, leaf, BASIC | ROOT | POINT | TYPE};
  OK(syscall(STATMOUNT, &request, &status, sizeof status, 0));
  CHECK(status.mask == request.parameter && status.id == leaf && status.parent == tree && status.magic == 0x01021994);
  CHECK(status.attributes == MOUNT_ATTR_NODEV && status.propagation == MS_SHARED && status.peer_group && !status.master);
  CHECK(!strcmp(status.strings + status.type, "tmpfs") && !strcmp(status.strings + status.root, "/"));
  CHECK(!strcmp(status.strings + status.point, realpath("tree/leaf", 0)));
  FAILS(syscall(STATMOUNT, &request, &status, 513, 0), EOVERFLOW);
}
