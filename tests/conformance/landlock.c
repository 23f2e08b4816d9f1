#include "check.h"
#include <netinet/in.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/un.h>

enum {
  EXECUTE = 1, WRITE_FILE = 2, READ_FILE = 4, READ_DIR = 8, REMOVE_DIR = 16, REMOVE_FILE = 32, MAKE_DIR = 128, MAKE_REG = 256,
  MAKE_SOCK = 512, MAKE_FIFO = 1024, MAKE_SYM = 4096, REFER = 8192, TRUNCATE = 16384, IOCTL_DEV = 32768
};
enum { BIND_TCP = 1, CONNECT_TCP = 2, ABSTRACT_SOCKETS = 1, SIGNALS = 2, PATH_BENEATH = 1, NET_PORT = 2 };
struct __attribute__((packed)) beneath { uint64_t access; int parent; };

static long create(const void *attributes, size_t size, int flags) { return syscall(SYS_landlock_create_ruleset, attributes, size, flags); }
static long add(int set, int kind, const void *rule) { return syscall(SYS_landlock_add_rule, set, kind, rule, 0); }

static void need_landlock(void) {
  if (create(0, 0, 1) < 6) SKIP("this kernel's Landlock is older than that of Linux 6.12");
}
static int ruleset(uint64_t fs, uint64_t net, uint64_t scoped) {
  need_landlock();
  return OK(create((uint64_t[]){fs, net, scoped}, 24, 0));
}
static int allow(int set, const char *path, uint64_t access) {
  int fd = OK(open(path, O_PATH));
  OK(add(set, PATH_BENEATH, &(struct beneath){access, fd})), close(fd);
  return set;
}
static void enforce(int set) { OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)), OK(syscall(SYS_landlock_restrict_self, set, 0)); }
static void make_tree(void) {
  need_landlock();
  OK(mkdir("in", 0755)), OK(mkdir("in/deep", 0755)), OK(mkdir("out", 0755)), OK(mkdir("out/deep", 0755));
  close(file_with("in/deep/file", "in")), close(file_with("out/file", "out"));
}

TEST(bad_rulesets_and_rules_are_refused) {
  int set = ruleset(READ_FILE | READ_DIR, BIND_TCP, 0), here = OK(open(".", O_PATH)), ends[2];
  EQUAL(fcntl(set, F_GETFD), FD_CLOEXEC);
  FAILS(create((uint64_t[]){0}, 8, 0), ENOMSG);
  FAILS(create((uint64_t[]){1L << 62}, 8, 0), EINVAL);
  FAILS(create((uint64_t[]){1}, 7, 0), EINVAL);
  FAILS(create((uint64_t[32]){1, [31] = 1}, 256, 0), E2BIG);
  FAILS(create(0, 8, 0), EFAULT);
  FAILS(create((uint64_t[]){1}, 8, 1), EINVAL);
  FAILS(add(set, PATH_BENEATH, &(struct beneath){0, here}), ENOMSG);
  FAILS(add(set, PATH_BENEATH, &(struct beneath){WRITE_FILE, here}), EINVAL);
  FAILS(add(set, PATH_BENEATH, &(struct beneath){READ_DIR, file_with("file", "")}), EINVAL);
  FAILS(add(set, PATH_BENEATH, &(struct beneath){READ_FILE, 999}), EBADF);
  OK(pipe(ends));
  FAILS(add(set, PATH_BENEATH, &(struct beneath){READ_FILE, ends[0]}), EBADFD);
  FAILS(add(ends[0], PATH_BENEATH, &(struct beneath){READ_FILE, here}), EBADFD);
  FAILS(add(set, NET_PORT, (uint64_t[]){BIND_TCP, 65536}), EINVAL);
  FAILS(add(set, 77, (uint64_t[]){BIND_TCP, 1}), EINVAL);
  for (int layer = 0; layer < 16; layer++) enforce(set);
  FAILS(syscall(SYS_landlock_restrict_self, set, 0), E2BIG);
}

TEST(a_rule_covers_what_is_beneath_it) {
  make_tree(), OK(symlink("../out/file", "in/link"));
  int earlier = OK(open("out/file", O_RDWR)), set = allow(ruleset(READ_FILE | WRITE_FILE | READ_DIR, 0, 0), "in", READ_FILE | READ_DIR);
  enforce(set), allow(set, "out", READ_FILE);
  OK(open("in/deep/file", O_RDONLY)), OK(open("in/deep", O_RDONLY)), OK(open("out/file", O_PATH)), expect_read(earlier, "out");
  FAILS(open("in/deep/file", O_RDWR), EACCES);
  FAILS(open("out", O_RDONLY), EACCES);
  FAILS(open("in/link", O_RDONLY), EACCES);
  FAILS(open("in/../out/file", O_RDONLY), EACCES);
  char again[32];
  sprintf(again, "/proc/self/fd/%d", earlier);
  FAILS(open(again, O_RDONLY), EACCES);
  sprintf(again, "/proc/self/fd/%d", OK(memfd_create("", 0)));
  OK(open(again, O_RDWR));
  EQUAL(reap(CHILD(FAILS(open("out/file", O_RDONLY), EACCES))), 0);
}

TEST(a_rule_follows_its_file_and_not_its_name) {
  make_tree();
  enforce(allow(allow(ruleset(READ_FILE, 0, 0), "in", READ_FILE), "out/file", READ_FILE));
  OK(rename("in", "renamed")), OK(open("renamed/deep/file", O_RDONLY)), close(OK(open("out/file", O_RDONLY)));
  OK(unlink("out/file")), OK(mknod("out/file", 0644, 0));
  FAILS(open("out/file", O_RDONLY), EACCES);
}

TEST(every_layer_must_allow) {
  make_tree();
  enforce(allow(ruleset(READ_FILE, 0, 0), "in", READ_FILE));
  enforce(allow(ruleset(READ_FILE | WRITE_FILE, 0, 0), ".", READ_FILE));
  OK(open("in/deep/file", O_RDONLY));
  FAILS(open("out/file", O_RDONLY), EACCES);
  FAILS(open("in/deep/file", O_WRONLY), EACCES);
}

TEST(making_and_removing_take_the_right_of_each_kind) {
  uint64_t all = REMOVE_DIR | REMOVE_FILE | MAKE_DIR | MAKE_REG | MAKE_SOCK | MAKE_FIFO | MAKE_SYM;
  make_tree(), enforce(allow(ruleset(all, 0, 0), "in", MAKE_DIR | MAKE_SYM | REMOVE_FILE));
  OK(mkdir("in/new", 0755)), OK(symlink("x", "in/link")), OK(rename("in/link", "in/renamed")), OK(unlink("in/renamed"));
  FAILS(rmdir("in/new"), EACCES);
  FAILS(creat("in/file", 0644), EACCES);
  FAILS(mkfifo("in/fifo", 0644), EACCES);
  FAILS(bind(OK(socket(AF_UNIX, SOCK_STREAM, 0)), (void *)&(struct sockaddr_un){AF_UNIX, "in/socket"}, sizeof(struct sockaddr_un)), EACCES);
  FAILS(rename("in/deep/file", "in/deep/other"), EACCES);
  FAILS(link("in/deep/file", "in/deep/other"), EACCES);
  FAILS(mkdir("out/new", 0755), EACCES);
  FAILS(mkdir("out/deep", 0755), EEXIST);
  FAILS(unlink("out/file"), EACCES);
}

TEST(a_file_cannot_be_moved_to_where_it_would_gain_rights) {
  uint64_t moving = MAKE_REG | REMOVE_FILE | REFER;
  make_tree();
  EQUAL(reap(CHILD(enforce(allow(ruleset(READ_FILE, 0, 0), ".", READ_FILE)), FAILS(rename("out/file", "out/deep/file"), EXDEV))), 0);
  enforce(allow(allow(ruleset(moving | READ_FILE, 0, 0), "in", moving | READ_FILE), "out", moving));
  FAILS(rename("out/file", "in/file"), EXDEV);
  FAILS(link("out/file", "in/file"), EXDEV);
  FAILS(renameat2(AT_FDCWD, "in/deep/file", AT_FDCWD, "out/file", RENAME_EXCHANGE), EXDEV);
  FAILS(rename("out/file", "file"), EACCES);
  OK(link("in/deep/file", "in/file")), OK(rename("in/file", "out/deep/file"));
  FAILS(open("out/deep/file", O_RDONLY), EACCES);
}

TEST(the_rights_to_truncate_and_to_control_a_device_stay_with_an_open_file) {
  make_tree();
  int earlier = OK(open("out/file", O_WRONLY)), flag = 1;
  enforce(allow(ruleset(TRUNCATE | IOCTL_DEV, 0, 0), "in", TRUNCATE));
  FAILS(truncate("out/file", 0), EACCES);
  FAILS(open("out/file", O_RDONLY | O_TRUNC), EACCES);
  FAILS(ftruncate(OK(open("out/file", O_WRONLY)), 0), EACCES);
  OK(ftruncate(earlier, 1)), OK(truncate("in/deep/file", 0)), OK(creat("out/new", 0644));
  int device = OK(open("/dev/null", O_RDWR));
  FAILS(ioctl(device, TCGETS, (char[64]){0}), EACCES);
  OK(ioctl(device, FIONBIO, &flag));
}

TEST(a_program_takes_the_right_to_execute) {
  enforce(allow(ruleset(EXECUTE, 0, 0), ".", EXECUTE));
  FAILS(execl("/proc/self/exe", "conformance", "nothing", NULL), EACCES);
}

TEST(mounts_cannot_be_changed) {
  enter_user_namespace(CLONE_NEWNS), make_tree();
  OK(mount("none", "in/deep", "tmpfs", 0, 0)), close(file_with("in/deep/other", "")), OK(mount("out", "out/deep", 0, MS_BIND, 0));
  enforce(allow(ruleset(READ_FILE, 0, 0), "in", READ_FILE));
  OK(open("in/deep/other", O_RDONLY));
  FAILS(open("out/deep/file", O_RDONLY), EACCES);
  FAILS(mount("out", "in", 0, MS_BIND, 0), EPERM);
  FAILS(umount("in/deep"), EPERM);
  FAILS(syscall(SYS_move_mount, AT_FDCWD, "out/deep", AT_FDCWD, "in", 0), EPERM);
  FAILS(syscall(SYS_pivot_root, "in/deep", "in/deep"), EPERM);
}

TEST(tcp_is_confined_by_port) {
  struct sockaddr_in open = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}}, closed = open, any = open;
  socklen_t size = sizeof open;
  int set = ruleset(0, BIND_TCP | CONNECT_TCP, 0);
  for (struct sockaddr_in *address = &open; address; address = address == &open ? &closed : 0) {
    int listener = OK(socket(AF_INET, SOCK_STREAM, 0));
    OK(bind(listener, (void *)address, size)), OK(listen(listener, 1)), OK(getsockname(listener, (void *)address, &size));
  }
  OK(add(set, NET_PORT, (uint64_t[]){CONNECT_TCP, ntohs(open.sin_port)})), enforce(set);
  OK(connect(OK(socket(AF_INET, SOCK_STREAM, 0)), (void *)&open, size));
  FAILS(connect(OK(socket(AF_INET, SOCK_STREAM, 0)), (void *)&closed, size), EACCES);
  FAILS(bind(OK(socket(AF_INET, SOCK_STREAM, 0)), (void *)&any, size), EACCES);
  OK(bind(OK(socket(AF_INET, SOCK_DGRAM, 0)), (void *)&any, size));
}

TEST(a_message_queue_takes_the_rights_of_a_file) {
  enter_user_namespace(CLONE_NEWIPC), OK(syscall(SYS_mq_open, "queue", O_CREAT | O_RDWR, 0600, 0));
  enforce(ruleset(WRITE_FILE, 0, 0));
  OK(syscall(SYS_mq_open, "queue", O_RDONLY, 0, 0));
  FAILS(syscall(SYS_mq_open, "queue", O_WRONLY, 0, 0), EACCES);
}

TEST(only_what_is_as_confined_can_be_traced) {
  need_landlock();
  char path[32];
  pid_t outside = CHILD(pause());
  EQUAL(reap(CHILD(enforce(ruleset(MAKE_FIFO, 0, 0)); pid_t inside = CHILD(pause());
                   FAILS(ptrace(PTRACE_SEIZE, outside, 0, 0), EPERM);
                   sprintf(path, "/proc/%d/mem", outside); FAILS(open(path, O_RDONLY), EACCES);
                   OK(ptrace(PTRACE_SEIZE, inside, 0, 0)), OK(kill(inside, SIGKILL)), OK(kill(outside, 0)))), 0);
  kill(outside, SIGKILL);
}

static int abstract_listener(struct sockaddr_un *address, socklen_t *size) {
  int listener = OK(socket(AF_UNIX, SOCK_STREAM, 0));
  *address = (struct sockaddr_un){AF_UNIX}, *size = sizeof *address;
  OK(bind(listener, (void *)address, sizeof(sa_family_t))), OK(listen(listener, 1));
  return OK(getsockname(listener, (void *)address, size));
}

TEST(signals_and_abstract_sockets_are_scoped) {
  need_landlock();
  struct sockaddr_un outer, inner;
  socklen_t size;
  abstract_listener(&outer, &size), enforce(ruleset(0, 0, ABSTRACT_SOCKETS | SIGNALS)), abstract_listener(&inner, &size);
  FAILS(connect(OK(socket(AF_UNIX, SOCK_STREAM, 0)), (void *)&outer, size), EPERM);
  OK(connect(OK(socket(AF_UNIX, SOCK_STREAM, 0)), (void *)&inner, size));
  FAILS(kill(getppid(), 0), EPERM);
  pid_t child = CHILD(pause());
  OK(kill(child, SIGKILL)), reap(child);
}

TEST(it_is_among_the_security_modules) {
  uint64_t ids[16];
  uint32_t size = 0;
  ruleset(READ_FILE, 0, 0);
  FAILS(syscall(461, ids, &size, 0), E2BIG);
  long count = OK(syscall(461, ids, &size, 0));
  CHECK(size == count * sizeof *ids && memmem(ids, size, &(uint64_t){110}, sizeof *ids));
}
