#include "check.h"
#include <dirent.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <sys/mount.h>
#include <sys/statfs.h>
#include <sys/sysmacros.h>
#include <sys/xattr.h>

#define LAYERS "lowerdir=top:bottom,upperdir=upper,workdir=work"

static int has(const char *path) { return !faccessat(AT_FDCWD, path, F_OK, AT_SYMLINK_NOFOLLOW); }
static void put(const char *path, const char *text) { close(file_with(path, text)); }
static struct stat look(const char *path) { struct stat status; return OK(lstat(path, &status)), status; }
static int is_whiteout(const char *path) { return S_ISCHR(look(path).st_mode) && !look(path).st_rdev; }
static int try_mount(const char *options) { return mount("overlay", "m", "overlay", 0, options); }
static void mount_layers(void) { OK(try_mount(LAYERS ",userxattr")); }
#define SAYS(path, text) CHECK(!strcmp(text_of(path), text))

static int is_opaque(const char *path) {
  char value = 0;
  return getxattr(path, "user.overlay.opaque", &value, 1) == 1 && value == 'y';
}

// The sorted names in a directory, each followed by a space. Each entry's type must be what `lstat` says.
static const char *names_in(const char *path) {
  static char text[256], child[512];
  struct dirent **entries;
  int count = OK(scandir(path, &entries, 0, alphasort));
  for (int i = 2 + (*text = 0); i < count; i++) {
    sprintf(child, "%s/%s", path, entries[i]->d_name), strcat(strcat(text, entries[i]->d_name), " ");
    EQUAL(DTTOIF(entries[i]->d_type), look(child).st_mode & S_IFMT);
  }
  return text;
}
#define LISTS(path, names) CHECK(!strcmp(names_in(path), names))

// Goes to a tmpfs with the layers, which are to be mounted on `m`.
static void make_layers(void) {
  OK(mount("none", ".", "tmpfs", 0, 0)), OK(chdir(getcwd(0, 0)));
  const char *all[] = {"top", "bottom", "upper", "work", "m", "top/both", "bottom/both", "bottom/deep", "bottom/deep/er"};
  for (int i = 0; i < 9; i++) OK(mkdir(all[i], 0755));
  put("top/file", "top"), put("bottom/file", "bottom"), put("top/both/a", "a"), put("bottom/both/b", "b");
  put("bottom/deep/er/c", "c");
}

static void set_up(void) {
  enter_user_namespace(CLONE_NEWNS), make_layers();
  if (setxattr("m", "user.probe", "", 0, 0)) SKIP("tmpfs has no user attributes before Linux 6.6");
}

TEST(layers_are_merged_from_the_top) {
  set_up();
  put("bottom/hidden", ""), OK(mknod("top/hidden", S_IFCHR, 0)), OK(symlink("file", "bottom/link"));
  OK(mkdir("top/closed", 0755)), OK(mkdir("bottom/closed", 0755)), put("bottom/closed/below", "");
  OK(setxattr("top/closed", "user.overlay.opaque", "y", 1, 0));
  OK(mkdir("upper/cut", 0755)), put("top/cut", ""), OK(mkdir("bottom/cut", 0755)), put("bottom/cut/below", "");
  mount_layers();
  LISTS("m", "both closed cut deep file link "), LISTS("m/both", "a b "), LISTS("m/closed", ""), LISTS("m/cut", "");
  SAYS("m/link", "top"), CHECK(!has("m/hidden") && !has("m/closed/below") && !is_opaque("m/closed"));
  EQUAL(listxattr("m/closed", (char[99]){0}, 99), 0), EQUAL(look("m/both").st_nlink, 1), EQUAL(look("m/deep").st_nlink, 3);
  struct statfs system;
  OK(statfs("m/file", &system)), EQUAL(system.f_type, 0x794c7630);
  CHECK(strstr(text_of("/proc/self/mountinfo"), " - overlay overlay rw," LAYERS));
}

TEST(a_change_copies_a_file_up_with_its_attributes) {
  set_up();
  struct timespec times[2] = {{100, 1}, {200, 2}};
  const char *lower = "bottom/deep/er/c", *file = "m/deep/er/c";
  OK(truncate(lower, 1 << 30)), OK(chmod(lower, 0640)), OK(setxattr(lower, "user.note", "n", 1, 0));
  OK(chmod("bottom/deep", 0710)), OK(utimensat(AT_FDCWD, lower, times, 0)), OK(utimensat(AT_FDCWD, "bottom/deep", times, 0));
  mount_layers();
  struct stat before = look(file);
  int reader = OK(open(file, O_RDONLY));
  FAILS(removexattr(file, "user.absent"), ENODATA), CHECK(!has("upper/deep"));
  int writer = OK(open(file, O_WRONLY));
  struct stat copy = look("upper/deep/er/c");
  CHECK(copy.st_mode == (S_IFREG | 0640) && copy.st_mtime == 200 && copy.st_size == 1 << 30 && copy.st_blocks < 9999);
  CHECK(look("upper/deep").st_mode == (S_IFDIR | 0710) && look("m/deep").st_mtime == 200);
  EQUAL(getxattr("upper/deep/er/c", "user.note", 0, 0), 1);
  CHECK(look(file).st_ino == before.st_ino && look(file).st_dev == before.st_dev && before.st_dev == look("m").st_dev);
  OK(write(writer, "new", 3)), OK(ftruncate(writer, 3)), expect_read(reader, "new"), SAYS(lower, "c");
  close(OK(open("m/file", O_WRONLY | O_TRUNC))), SAYS("m/file", ""), SAYS("top/file", "top");
}

TEST(removal_leaves_whiteouts_and_opaque_directories) {
  set_up(), mount_layers();
  int held = OK(open("m/file", O_RDONLY));
  OK(unlink("m/file")), CHECK(is_whiteout("upper/file") && !has("m/file")), expect_read(held, "top");
  put("m/file", "again"), SAYS("upper/file", "again"), OK(unlink("m/file")), CHECK(is_whiteout("upper/file"));
  put("m/own", ""), OK(unlink("m/own")), CHECK(!has("upper/own"));
  OK(unlink("m/both/a")), FAILS(rmdir("m/both"), ENOTEMPTY), FAILS(mkdir("m/both/b", 0755), EEXIST);
  OK(unlink("m/both/b")), OK(rmdir("m/both")), CHECK(is_whiteout("upper/both"));
  OK(mkdir("m/both", 0755)), CHECK(is_opaque("upper/both")), LISTS("m/both", ""), LISTS("upper/both", "");
  FAILS(mknod("m/whiteout", S_IFCHR, 0), EPERM);
  close(held), OK(umount("m")), mount_layers(), LISTS("m", "both deep "), LISTS("m/both", "");
}

TEST(only_directories_of_the_upper_layer_can_be_renamed) {
  set_up(), mount_layers();
  FAILS(rename("m/both", "m/other"), EXDEV), FAILS(rename("m/deep", "m/other"), EXDEV);
  OK(mkdir("m/new", 0755)), put("m/new/n", ""), FAILS(rename("m/new", "m/both"), ENOTEMPTY);
  FAILS(renameat2(AT_FDCWD, "m/new", AT_FDCWD, "m/both", RENAME_EXCHANGE), EXDEV);
  OK(unlink("m/both/a")), OK(unlink("m/both/b")), OK(rename("m/new", "m/both"));
  LISTS("m/both", "n "), LISTS("upper", "both "), CHECK(is_opaque("upper/both"));
  OK(rename("m/both", "m/deep/moved")), CHECK(is_whiteout("upper/both")), LISTS("m/deep", "er moved ");
  OK(rename("m/deep/moved", "m/both")), LISTS("m/both", "n "), LISTS("upper/deep", "");
}

TEST(a_renamed_file_leaves_a_whiteout) {
  set_up(), mount_layers();
  OK(rename("m/file", "m/both/b")), CHECK(is_whiteout("upper/file")), SAYS("m/both/b", "top");
  OK(renameat2(AT_FDCWD, "m/both/a", AT_FDCWD, "m/deep/er/c", RENAME_EXCHANGE));
  SAYS("m/both/a", "c"), SAYS("m/deep/er/c", "a");
  OK(renameat2(AT_FDCWD, "m/both/a", AT_FDCWD, "m/file", RENAME_NOREPLACE)), SAYS("m/file", "c"), LISTS("m/both", "b ");
}

TEST(a_copy_breaks_the_lower_layers_hard_links) {
  set_up(), OK(link("top/file", "top/twin")), mount_layers();
  EQUAL(look("m/file").st_ino, look("m/twin").st_ino);
  int fd = OK(open("m/twin", O_WRONLY));
  OK(write(fd, "new", 3)), SAYS("m/file", "top"), CHECK(look("m/file").st_ino != look("m/twin").st_ino);
  OK(unlink("m/file")), OK(link("m/twin", "m/file")), SAYS("m/file", "new"), EQUAL(look("m/twin").st_nlink, 2);
  int unnamed = OK(open("m/deep", O_TMPFILE | O_WRONLY, 0600));
  char path[32];
  sprintf(path, "/proc/self/fd/%d", unnamed), OK(linkat(AT_FDCWD, path, AT_FDCWD, "m/named", AT_SYMLINK_FOLLOW));
  CHECK(has("upper/named"));
}

TEST(locks_watches_and_mappings_go_through) {
  set_up(), mount_layers();
  int reader = OK(open("m/file", O_RDONLY)), watcher = OK(inotify_init());
  char *old = OK(mmap(0, PAGE, PROT_READ, MAP_SHARED, reader, 0));
  OK(flock(reader, LOCK_EX)), OK(inotify_add_watch(watcher, "m/file", IN_MODIFY));
  int writer = OK(open("m/file", O_RDWR));
  FAILS(flock(writer, LOCK_EX | LOCK_NB), EWOULDBLOCK);
  OK(write(writer, "T", 1)), EQUAL(events_of(watcher, 0), POLLIN);
  char *new = OK(mmap(0, PAGE, READ_WRITE, MAP_SHARED, writer, 0));
  new[1] = 'O', SAYS("upper/file", "TOp"), CHECK(!strcmp(old, "top"));
}

TEST(programs_run_from_a_lower_layer) {
  int program = OK(open("/proc/self/exe", O_RDONLY));
  set_up();
  int copy = OK(open("bottom/program", O_CREAT | O_WRONLY, 0755));
  for (char piece[PAGE], *end; (end = piece + OK(read(program, piece, PAGE))) > piece;) OK(write(copy, piece, end - piece));
  close(copy), mount_layers();
  EQUAL(reap(CHILD(execl("m/program", "program", "--exit", "9", NULL))), W_EXITCODE(9, 0)), CHECK(!has("upper/program"));
}

TEST(without_an_upper_layer_it_is_read_only) {
  set_up(), OK(try_mount("lowerdir=top:bottom"));
  FAILS(open("m/file", O_WRONLY), EROFS), FAILS(mkdir("m/new", 0755), EROFS), FAILS(mount(0, "m", 0, MS_REMOUNT, 0), EROFS);
  OK(mkdir("second", 0755)), OK(mkdir("third", 0755));
  OK(mount("overlay", "second", "overlay", 0, "lowerdir=m,upperdir=upper,workdir=work,userxattr"));
  OK(chmod("second/both/b", 0600)), SAYS("upper/both/b", "b");
  FAILS(mount("overlay", "third", "overlay", 0, "lowerdir=second:top"), EINVAL);
}

TEST(bad_layers_are_refused) {
  set_up(), OK(mkdir("upper/inner", 0755)), OK(mkdir("other", 0755)), OK(mount("none", "other", "tmpfs", 0, 0));
  const char *invalid[] = {
      "", "lowerdir=top", "upperdir=upper,workdir=work", "lowerdir=top,upperdir=upper", "lowerdir=top:", LAYERS ",unknown",
      "lowerdir=top,upperdir=upper,workdir=upper/inner", "lowerdir=top,upperdir=upper,workdir=other", "lowerdir=top:/proc"};
  for (int i = 0; i < 9; i++) FAILS(try_mount(invalid[i]), EINVAL);
  FAILS(try_mount("lowerdir=top:absent"), ENOENT);
  FAILS(try_mount("lowerdir=top:top"), ELOOP), FAILS(try_mount("lowerdir=bottom:bottom/deep"), ELOOP);
  FAILS(try_mount("lowerdir=upper/inner,upperdir=upper,workdir=work"), ELOOP);
  OK(try_mount("lowerdir=.,upperdir=upper,workdir=work")), FAILS(access("m/upper", F_OK), ELOOP), CHECK(has("m/top"));
}

TEST(a_layer_cannot_uncover_what_a_locked_mount_hides) {
  set_up(), OK(mount("none", "top/both", "tmpfs", 0, 0));
  enter_user_namespace(CLONE_NEWNS), FAILS(try_mount("lowerdir=top:bottom"), EINVAL);
}

TEST(the_new_mount_api_takes_layers_one_by_one) {
  set_up(), OK(rename("top", "to:p"));
  int context = OK(syscall(SYS_fsopen, "overlay", 0));
  if (syscall(SYS_fsconfig, context, FSCONFIG_SET_STRING, "lowerdir+", "to:p", 0)) SKIP("it needs Linux 6.8");
  OK(syscall(SYS_fsconfig, context, FSCONFIG_SET_STRING, "lowerdir+", "bottom", 0));
  FAILS(syscall(SYS_fsconfig, context, FSCONFIG_SET_FLAG, "unknown", 0, 0), EINVAL);
  OK(syscall(SYS_fsconfig, context, FSCONFIG_CMD_CREATE, 0, 0, 0));
  OK(syscall(SYS_move_mount, OK(syscall(SYS_fsmount, context, 0, 0)), "", AT_FDCWD, "m", MOVE_MOUNT_F_EMPTY_PATH));
  LISTS("m/both", "a b "), OK(umount2("m", MNT_DETACH)), OK(try_mount("lowerdir=to\\:p:bottom")), SAYS("m/file", "top");
}

static void set_up_as_root(void) {
  if (geteuid() || unshare(CLONE_NEWNS)) SKIP("it needs root");
  OK(mount(0, "/", 0, MS_REC | MS_PRIVATE, 0)), make_layers();
}

TEST(root_keeps_its_marks_in_trusted_attributes) {
  set_up_as_root(), OK(chown("top/both", 12, 34)), OK(mknod("top/both/null", S_IFCHR | 0666, makedev(1, 3))), OK(try_mount(LAYERS));
  OK(chmod("m/both/null", 0600)), EQUAL(look("upper/both/null").st_rdev, makedev(1, 3)), EQUAL(look("upper/both").st_gid, 34);
  OK(unlink("m/deep/er/c")), OK(rmdir("m/deep/er")), OK(mkdir("m/deep/er", 0755));
  EQUAL(getxattr("upper/deep/er", "trusted.overlay.opaque", 0, 0), 1), EQUAL(listxattr("m/deep/er", (char[99]){0}, 99), 0);
  // Another user's change copies up directories that only the mounter could make.
  OK(chmod("m/both/a", 0666)), OK(chmod("bottom/both/b", 0666)), OK(seteuid(56));
  put("m/both/b", "mine"), FAILS(open("m/file", O_WRONLY), EACCES), EQUAL(look("upper/both/b").st_uid, 0);
}

TEST(the_mounter_gains_no_access_to_the_layers) {
  set_up_as_root(), OK(chmod("bottom/both", 0700)), OK(chmod("top/file", 04777));
  OK(chown("upper", 56, 56)), OK(chown("work", 56, 56)), OK(setresgid(56, 56, 56)), OK(setresuid(56, 56, 56));
  OK(syscall(SYS_prctl, 4 /* PR_SET_DUMPABLE */, 1)), enter_user_namespace(CLONE_NEWNS), OK(try_mount(LAYERS));
  SAYS("m/both/a", "a"), FAILS(open("m/both/b", O_RDONLY), EACCES);
  CHECK(open("m/file", O_WRONLY) == -1 && (errno == EACCES || errno == EOVERFLOW) && !has("upper/file"));
}

TEST(no_directory_ends_up_inside_itself_when_the_upper_layer_is_changed) {
  set_up(), mount_layers();
  OK(mkdir("m/outer", 0755)), OK(mkdir("m/inner", 0755));
  int inner = OK(open("m/inner", O_RDONLY));
  OK(rename("upper/inner", "upper/outer/inner"));
  // Which error it is has changed between releases of Linux.
  CHECK(renameat(AT_FDCWD, "m/outer", inner, "lost") < 0 && has("upper/outer/inner"));
}
