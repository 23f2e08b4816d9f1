#include "check.h"
#include <sys/epoll.h>
#include <sys/mount.h>
#include <sys/utsname.h>

static void mount_tmpfs(const char *path) { mkdir(path, 0755), OK(mount("none", path, "tmpfs", 0, 0)); }
static void bind_mount(const char *from, const char *to) { mkdir(to, 0755), OK(mount(from, to, 0, MS_BIND, 0)); }
static void make(const char *path, int kind) { OK(mount(0, path, 0, kind, 0)); }
static void mount_marker(const char *path) {
  char marker[64];
  mount_tmpfs(path), sprintf(marker, "%s/marker", path), close(file_with(marker, ""));
}
static int has(const char *path) { return !access(path, F_OK); }

// Goes to an empty file system in namespaces of its own, with a shared mount at `first`.
static void set_up(void) {
  enter_user_namespace(CLONE_NEWNS);
  mount_tmpfs("top"), OK(chdir("top")), make(".", MS_PRIVATE);
  mount_tmpfs("first"), make("first", MS_SHARED);
}

TEST(peers_share_mounts_and_unmounts) {
  set_up();
  bind_mount("first", "peer");
  mount_marker("peer/a");
  CHECK(has("first/a/marker"));
  mount_marker("first/a/b");
  CHECK(has("peer/a/b/marker"));
  int user = OK(open("first/a/b/marker", O_RDONLY));
  FAILS(umount("peer/a/b"), EBUSY);
  close(user), OK(umount("peer/a/b")), OK(umount("first/a"));
  CHECK(!has("peer/a/marker"));
}

TEST(a_slave_receives_and_does_not_send) {
  set_up();
  bind_mount("first", "slave"), make("slave", MS_SLAVE), make("slave", MS_SHARED);
  bind_mount("slave", "lowest"), make("lowest", MS_SLAVE);
  CHECK(strstr(text_of("/proc/self/mountinfo"), " master:"));
  mount_marker("first/a"), mount_marker("slave/b"), mount_marker("lowest/c");
  CHECK(has("slave/a/marker") && has("lowest/a/marker") && has("lowest/b/marker"));
  CHECK(!has("first/b/marker") && !has("slave/c/marker"));
  make("slave", MS_PRIVATE), mount_marker("first/d");
  CHECK(!has("slave/d/marker") && has("lowest/d/marker"));
}

TEST(a_bind_mount_receives_only_what_it_shows) {
  set_up();
  OK(mkdir("first/part", 0755)), bind_mount("first/part", "peer");
  mount_marker("first/a"), mount_marker("first/part/b");
  CHECK(has("peer/b/marker") && !strstr(text_of("/proc/self/mounts"), "/peer/a"));
}

TEST(mounts_cross_namespaces_but_not_up_in_privilege) {
  set_up();
  EQUAL(reap(CHILD(OK(unshare(CLONE_NEWNS)), mount_marker("first/a"))), 0);
  EQUAL(reap(CHILD(enter_user_namespace(CLONE_NEWNS), mount_marker("first/b"))), 0);
  CHECK(has("first/a/marker") && !has("first/b/marker"));
}

TEST(a_mount_cannot_be_moved_out_of_a_shared_one) {
  set_up();
  mount_tmpfs("first/a"), OK(mkdir("b", 0755));
  FAILS(mount("first/a", "b", 0, MS_MOVE, 0), EINVAL);
  bind_mount("first", "peer"), mount_marker("c"), OK(mkdir("first/c", 0755));
  OK(mount("c", "first/c", 0, MS_MOVE, 0));
  CHECK(has("peer/c/marker"));
}

TEST(a_namespace_can_be_kept_by_its_file_in_an_earlier_one) {
  // Linux may number namespaces in order only on one CPU.
  cpu_set_t one = {0};
  CPU_SET(OK(sched_getcpu()), &one), OK(sched_setaffinity(0, sizeof one, &one)), set_up();
  close(file_with("kept", "")), close(file_with("first/kept", "")), bind_mount("first", "peer");
  FAILS(mount("/proc/self/ns/mnt", "kept", 0, MS_BIND, 0), EINVAL);
  char path[64], *top = getcwd(0, 0);
  pid_t child = CHILD(OK(unshare(CLONE_NEWNS)), mount_marker("inside"), raise(SIGSTOP));
  await_state(child, 'T'), sprintf(path, "/proc/%d/ns/mnt", child);
  FAILS(mount(path, "first/kept", 0, MS_BIND, 0), EINVAL), OK(mount(path, "kept", 0, MS_BIND, 0));
  kill(child, SIGKILL), reap(child);
  EQUAL(reap(CHILD(OK(unshare(CLONE_NEWNS)), CHECK(!strstr(text_of("/proc/self/mounts"), "/kept nsfs")))), 0);
  CHECK(!has("inside/marker")), OK(setns(OK(open("kept", O_RDONLY)), CLONE_NEWNS)), OK(chdir(top)), CHECK(has("inside/marker"));
}

TEST(a_mount_can_be_put_beneath_another) {
  enum { BENEATH = 0x200 };
  set_up();
  mount_marker("old"), mount_tmpfs("new"), close(file_with("new/fresh", "")), OK(mkdir("plain", 0755)), mount_tmpfs("old/inner");
  FAILS(syscall(SYS_move_mount, AT_FDCWD, "new", AT_FDCWD, "plain", BENEATH), EINVAL);
  FAILS(syscall(SYS_move_mount, AT_FDCWD, "old/inner", AT_FDCWD, "old", BENEATH), EINVAL);
  struct utsname host;
  OK(uname(&host));
  if (strverscmp(host.release, "6.5") < 0) SKIP("it needs Linux 6.5");
  OK(syscall(SYS_move_mount, AT_FDCWD, "new", AT_FDCWD, "old", BENEATH));
  CHECK(has("old/marker") && has("old/../plain") && !has("new/fresh"));
  OK(umount2("old", MNT_DETACH)), CHECK(has("old/fresh")), OK(umount("old")), CHECK(!has("old/fresh"));
}

TEST(the_table_of_mounts_can_be_polled_for_changes) {
  set_up();
  struct pollfd table = {OK(open("/proc/self/mountinfo", O_RDONLY)), POLLPRI};
  struct epoll_event event = {EPOLLIN | EPOLLET};
  int set = OK(epoll_create1(0));
  OK(epoll_ctl(set, EPOLL_CTL_ADD, OK(open("/proc/self/mounts", O_RDONLY)), &event));
  CHECK(epoll_wait(set, &event, 1, 0) == 1 && epoll_wait(set, &event, 1, 0) == 0 && poll(&table, 1, 0) == 0);
  pid_t child = CHILD(OK(unshare(CLONE_NEWNS)), mount_tmpfs("first/a"));
  CHECK(poll(&table, 1, -1) == 1 && table.revents == (POLLPRI | POLLERR) && reap(child) == 0);
  CHECK(poll(&table, 1, 0) == 0 && epoll_wait(set, &event, 1, 0) == 1);
  OK(umount("first/a"));
  EQUAL(poll(&table, 1, 0), 1);
}

TEST(propagation_does_not_remove_an_inherited_mount) {
  set_up();
  mount_marker("first/a"), OK(mkdir("copy", 0755));
  enter_user_namespace(CLONE_NEWNS), make("first", MS_SHARED);
  FAILS(umount("first/a"), EINVAL);
  OK(mount("first", "copy", 0, MS_BIND | MS_REC, 0)), OK(umount2("copy", MNT_DETACH));
  CHECK(has("first/a/marker") && !has("copy/a"));
}

TEST(a_whole_tree_is_unmounted_from_its_peers) {
  set_up();
  bind_mount("first", "peer"), mount_marker("first/a"), mount_marker("first/a/b");
  OK(umount2("first/a", MNT_DETACH));
  CHECK(!strstr(text_of("/proc/self/mounts"), "/peer/a"));
}

TEST(a_mount_is_busy_while_anything_is_in_it) {
  set_up();
  mount_marker("used");
  int ready[2], file = OK(open("used/marker", O_RDWR));
  OK(ftruncate(file, 1));
  void *mapping = OK(mmap(0, 1, PROT_READ, MAP_SHARED, file, 0));
  close(file);
  FAILS(umount("used"), EBUSY);
  munmap(mapping, 1), OK(pipe(ready));
  pid_t child = CHILD(OK(chdir("used")), OK(write(ready[1], "x", 1)), pause());
  expect_read(ready[0], "x");
  FAILS(umount("used"), EBUSY);
  kill(child, SIGKILL), reap(child);
  OK(umount("used"));
}
