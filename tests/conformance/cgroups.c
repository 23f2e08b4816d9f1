// What a tree of version 2 has without any controller, since the host may have given those to version 1.
#include "syscalls.h"
#include <linux/bpf.h>
#include <linux/sched.h>
#include <sys/inotify.h>
#include <sys/mount.h>
#include <sys/sysmacros.h>

#define SAYS(path, text) CHECK(!strcmp(text_of(path), text))

static int try_write(const char *path, const char *text) {
  int fd = open(path, O_WRONLY), result = fd < 0 ? -1 : write(fd, text, strlen(text)), error = errno;
  return close(fd), errno = error, result;
}
#define SET(path, text) OK(try_write(path, text))

static int move(const char *group, pid_t pid) {
  char path[64], text[16];
  return sprintf(path, "%s/cgroup.procs", group), sprintf(text, "%d", pid), try_write(path, text);
}

static const char *group_of(pid_t pid) {
  char path[64];
  return sprintf(path, "/proc/%d/cgroup", pid), strstr(text_of(path), "0::") + 3;
}

static void await_event(const char *path, const char *line) {
  int fd = OK(open(path, O_RDONLY));
  for (char text[64] = ""; OK(pread(fd, text, 63, 0)), !strstr(text, line);) OK(poll(&(struct pollfd){fd, POLLPRI}, 1, -1));
  close(fd);
}

// Runs the test in a new group, which is its working directory and the root of its namespace, with `a` and `a/b` below.
static void in_own_tree(void (*test)(void)) {
  char top[] = "tree/conformance-XXXXXX";
  if (geteuid() || unshare(CLONE_NEWNS | CLONE_NEWCGROUP)) SKIP("it needs root");
  OK(mount(0, "/", 0, MS_REC | MS_PRIVATE, 0)), OK(mount("none", ".", "tmpfs", 0, 0)), OK(chdir(getcwd(0, 0)));
  OK(mkdir("tree", 0755)), OK(mkdir("own", 0755)), OK(mount("none", "tree", "cgroup2", 0, 0)), CHECK(mkdtemp(top));
  int status = reap(CHILD(OK(chmod(top, 0755)), OK(move(top, 0)), OK(unshare(CLONE_NEWCGROUP)),
                          OK(mount("none", "own", "cgroup2", 0, 0)), OK(chdir("own")), OK(mkdir("a", 0755)),
                          OK(mkdir("a/b", 0755)), test()));
  OK(chdir(top)), SET("cgroup.kill", "1"), await_event("cgroup.events", "populated 0");
  rmdir("a/b"), rmdir("a/c"), rmdir("a"), OK(chdir("../..")), OK(rmdir(top)), EQUAL(status, 0);
}
#define CGROUP_TEST(name) \
  static void name##_body(void); \
  TEST(name) { in_own_tree(name##_body); } \
  static void name##_body(void)

CGROUP_TEST(a_process_moves_and_its_children_follow) {
  CHECK(!strcmp(group_of(getpid()), "/\n")), SAYS("a/cgroup.events", "populated 0\nfrozen 0\n"), OK(move("a/b", 0));
  pid_t child = CHILD(pause());
  CHECK(!strcmp(group_of(child), "/a/b\n")), OK(move(".", 0));
  EQUAL(atoi(text_of("a/b/cgroup.procs")), child), EQUAL(atoi(text_of("a/b/cgroup.threads")), child), SAYS("a/cgroup.procs", "");
  SAYS("a/cgroup.events", "populated 1\nfrozen 0\n"), FAILS(rmdir("a/b"), EBUSY), FAILS(rmdir("a"), EBUSY);
  FAILS(move("a", NO_PID), ESRCH), FAILS(try_write("a/cgroup.procs", "x"), EINVAL);
  FAILS(try_write("a/cgroup.threads", "0"), EOPNOTSUPP);
  int events = OK(open("a/b/cgroup.events", O_RDONLY));
  kill(child, SIGKILL), await_state(child, 'Z'), await_event("a/b/cgroup.events", "populated 0"), OK(rmdir("a/b"));
  CHECK(!strcmp(group_of(child), "/a/b (deleted)\n")), FAILS(read(events, buffer, 1), ENODEV);
}

CGROUP_TEST(the_tree_takes_only_directories_within_its_limits) {
  FAILS(open("file", O_CREAT | O_WRONLY, 0600), EACCES), FAILS(unlink("cgroup.procs"), EPERM), FAILS(rename("a", "z"), EPERM);
  FAILS(mkdir("new\nline", 0755), EINVAL), CHECK(strstr(text_of("cgroup.stat"), "nr_descendants 2\n"));
  SET("cgroup.max.depth", "2"), FAILS(mkdir("a/b/c", 0755), EAGAIN), FAILS(try_write("cgroup.max.depth", "-1"), ERANGE);
  SET("cgroup.max.descendants", "2"), FAILS(mkdir("a/c", 0755), EAGAIN), SET("cgroup.max.descendants", "max"), OK(mkdir("a/c", 0755));
  FAILS(try_write("a/cgroup.subtree_control", "+unknown"), EINVAL);
}

CGROUP_TEST(a_namespace_shows_paths_from_its_root) {
  pid_t outside = CHILD(pause());
  OK(mkdir("a/c", 0755)), OK(move("a/c", outside)), OK(move("a/b", 0)), OK(unshare(CLONE_NEWCGROUP));
  CHECK(!strcmp(group_of(getpid()), "/\n")), CHECK(!strcmp(group_of(outside), "/../c\n"));
}

CGROUP_TEST(a_frozen_process_neither_runs_nor_reads) {
  volatile long *count = OK(mmap(0, PAGE, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  int ends[2];
  OK(pipe(ends));
  pid_t spinner = CHILD(for (;;) ++*count), reader = CHILD(expect_read(ends[0], "x"));
  OK(move("a/b", spinner)), OK(move("a", reader)), await_state(reader, 'S');
  SET("a/cgroup.freeze", "1"), await_event("a/b/cgroup.events", "frozen 1"), await_state(spinner, 'S');
  await_event("a/cgroup.events", "frozen 1"), SAYS("a/b/cgroup.freeze", "0\n");
  long before = *count;
  OK(write(ends[1], "x", 1)), usleep(30000), EQUAL(*count, before), EQUAL(events_of(ends[0], 0), POLLIN);
  SET("a/b/cgroup.freeze", "1"), SET("a/cgroup.freeze", "0"), EQUAL(reap(reader), 0), EQUAL(*count, before);
  for (OK(move("a", spinner)); *count == before;) usleep(1000);
  OK(move("a/b", spinner)), await_event("a/b/cgroup.events", "frozen 1"), kill(spinner, SIGTERM), EQUAL(reap(spinner), SIGTERM);
  FAILS(try_write("a/cgroup.freeze", "2"), ERANGE);
}

CGROUP_TEST(killing_empties_the_subtree_and_inotify_hears_of_it) {
  pid_t first = CHILD(pause()), second = CHILD(pause());
  int watcher = OK(inotify_init());
  OK(inotify_add_watch(watcher, "a/cgroup.events", IN_MODIFY)), OK(move("a", first)), OK(move("a/b", second));
  OK(read(watcher, buffer, sizeof buffer)), FAILS(try_write("a/cgroup.kill", "0"), ERANGE), SET("a/cgroup.kill", "1");
  EQUAL(reap(first), SIGKILL), EQUAL(reap(second), SIGKILL), OK(read(watcher, buffer, sizeof buffer));
  SAYS("a/cgroup.events", "populated 0\nfrozen 0\n");
}

CGROUP_TEST(cpu_time_stays_with_the_group_where_it_was_used) {
  EQUAL(reap(CHILD(OK(move("a/b", 0)); while (nanos(CLOCK_PROCESS_CPUTIME_ID) < 60000000); OK(move(".", 0)))), 0);
  CHECK(atol(strchr(text_of("a/cpu.stat"), ' ')) > 30000);
}

static pid_t clone_into(int group, long flags) {
  struct clone_args arguments = {.flags = CLONE_INTO_CGROUP | flags, .exit_signal = SIGCHLD, .cgroup = group};
  return syscall(SYS_clone3, &arguments, sizeof arguments);
}

CGROUP_TEST(a_child_can_start_in_another_group) {
  int group = OK(open("a/b", O_PATH));
  pid_t child = OK(clone_into(group, CLONE_NEWCGROUP));
  if (!child) _exit(strcmp(group_of(getpid()), "/\n") || atoi(text_of("a/b/cgroup.procs")) != getpid());
  EQUAL(reap(child), 0), FAILS(clone_into(OK(open("/", O_PATH)), 0), EBADF);
  OK(seteuid(56)), FAILS(clone_into(group, 0), EACCES);
}

CGROUP_TEST(a_delegate_moves_processes_only_within_its_subtree) {
  pid_t outside = CHILD(pause());
  OK(chown("a", 56, 56)), OK(chown("a/cgroup.procs", 56, 56)), OK(move("a", 0)), OK(seteuid(56));
  OK(mkdir("a/c", 0755)), OK(move("a/c", 0)), FAILS(move("a/c", outside), EACCES), FAILS(move("a/b", 0), EACCES);
  FAILS(mkdir("z", 0755), EACCES);
}

#define BPF(command, ...) ({ \
  static union bpf_attr zero_; union bpf_attr attributes_ = zero_; __auto_type it = &attributes_; \
  __VA_ARGS__; syscall(SYS_bpf, command, it, sizeof *it); })
#define LOAD(...) ({ \
  struct bpf_insn code_[] = {__VA_ARGS__}; \
  BPF(BPF_PROG_LOAD, it->prog_type = BPF_PROG_TYPE_CGROUP_DEVICE, it->insns = (long)code_, it->insn_cnt = sizeof code_ / 8, \
      it->license = (long)"MIT"); })
#define RETURN(value) {BPF_ALU | BPF_MOV, 0, 0, 0, value}, {BPF_JMP | BPF_EXIT}
#define FIELD(target, offset) {BPF_LDX | BPF_MEM | BPF_W, target, 1, offset}

static int attach(int command, const char *group, int program, int flags, int replaced) {
  return BPF(command, it->target_fd = OK(open(group, O_RDONLY)), it->attach_bpf_fd = program, it->attach_type = BPF_CGROUP_DEVICE,
             it->attach_flags = flags, it->replace_bpf_fd = replaced);
}

// A program that refuses these kinds of access to devices with this minor number.
static int forbid(int minor, int access) {
  return OK(LOAD(FIELD(2, 8), FIELD(3, 0), {BPF_ALU | BPF_RSH, 3, 0, 0, 16}, {BPF_JMP | BPF_JNE, 2, 0, 3, minor},
                 {BPF_ALU | BPF_AND, 3, 0, 0, access}, {BPF_JMP32 | BPF_JEQ, 3, 0, 1, 0}, {BPF_JMP | BPF_JA, 0, 0, 2}, RETURN(1), RETURN(0)));
}

CGROUP_TEST(device_filters_are_obeyed) {
  int null = forbid(3, BPF_DEVCG_ACC_WRITE), zero = forbid(5, BPF_DEVCG_ACC_READ | BPF_DEVCG_ACC_MKNOD), any = OK(LOAD(RETURN(1)));
  OK(attach(BPF_PROG_ATTACH, "a", null, BPF_F_ALLOW_MULTI, 0)), OK(attach(BPF_PROG_ATTACH, "a/b", zero, BPF_F_ALLOW_MULTI, 0));
  OK(open("/dev/null", O_WRONLY)), OK(move("a/b", 0)), OK(open("/dev/null", O_RDONLY));
  FAILS(open("/dev/null", O_RDWR), EPERM), FAILS(open("/dev/zero", O_RDONLY), EPERM), FAILS(mknod("../zero", S_IFCHR, makedev(1, 5)), EPERM);
  FAILS(attach(BPF_PROG_ATTACH, "a", null, BPF_F_ALLOW_MULTI, 0), EINVAL), FAILS(attach(BPF_PROG_ATTACH, "a", any, 0, 0), EPERM);
  unsigned id = 0, info[2];
  OK(BPF(BPF_PROG_QUERY, it->query.target_fd = OK(open("a/b", O_RDONLY)), it->query.attach_type = BPF_CGROUP_DEVICE,
         it->query.prog_ids = (long)&id, it->query.prog_cnt = 1));
  close(zero), zero = OK(BPF(BPF_PROG_GET_FD_BY_ID, it->prog_id = id));
  OK(BPF(BPF_OBJ_GET_INFO_BY_FD, it->info.bpf_fd = zero, it->info.info = (long)info, it->info.info_len = sizeof info));
  CHECK(info[0] == BPF_PROG_TYPE_CGROUP_DEVICE && info[1] == id);
  OK(attach(BPF_PROG_ATTACH, "a/b", any, BPF_F_ALLOW_MULTI | BPF_F_REPLACE, zero)), OK(open("/dev/zero", O_RDONLY));
  FAILS(attach(BPF_PROG_DETACH, "a", any, 0, 0), ENOENT), OK(attach(BPF_PROG_DETACH, "a", null, 0, 0)), OK(open("/dev/null", O_WRONLY));
  OK(attach(BPF_PROG_ATTACH, "a", null, BPF_F_ALLOW_OVERRIDE, 0)), OK(open("/dev/null", O_WRONLY));
  OK(attach(BPF_PROG_ATTACH, ".", any, 0, 0)), FAILS(attach(BPF_PROG_ATTACH, "a", any, BPF_F_ALLOW_OVERRIDE, 0), EPERM);
}

CGROUP_TEST(an_unsound_filter_is_refused) {
  FAILS(LOAD({BPF_JMP | BPF_EXIT}), EACCES), FAILS(LOAD(FIELD(0, 12), RETURN(1)), EACCES);
  FAILS(LOAD({BPF_ALU | BPF_MOV, 0, 0, 0, 1}), EINVAL), FAILS(LOAD(RETURN(1), RETURN(0)), EINVAL);
  FAILS(LOAD({BPF_JMP | BPF_JA, 0, 0, -1}, RETURN(1)), EINVAL), FAILS(LOAD({BPF_JMP | BPF_JA, 0, 0, 9}, RETURN(1)), EINVAL);
  FAILS(LOAD({BPF_ALU | BPF_MOV, 12}, RETURN(1)), EINVAL);
}

SYSCALL(bpf) {
  ERROR(EINVAL, 9999, buffer, 8), ERROR(EFAULT, BPF_PROG_LOAD, BAD, 72), ERROR(E2BIG, BPF_PROG_LOAD, buffer, 2 * PAGE);
  FAILS(BPF(BPF_PROG_ATTACH, it->attach_bpf_fd = CLOSED, it->attach_type = BPF_CGROUP_DEVICE), EBADF);
  FAILS(BPF(BPF_PROG_ATTACH, it->attach_bpf_fd = plain(O_RDONLY), it->attach_type = BPF_CGROUP_DEVICE), EINVAL);
  FAILS(LOAD(RETURN(1)), EPERM), FAILS(BPF(BPF_PROG_GET_FD_BY_ID, it->prog_id = 1), EPERM);
}
