#include "check.h"
#include <stddef.h>
#include <sys/ptrace.h>
#include <sys/user.h>
#include <asm/prctl.h>
#include <linux/filter.h>
#include <linux/sched.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/user.h>

TEST(waitid_can_look_without_reaping) {
  siginfo_t info;
  pid_t child = CHILD(exit(3));
  OK(waitid(P_PID, child, &info, WEXITED | WNOWAIT));
  CHECK(info.si_pid == child && info.si_code == CLD_EXITED && info.si_status == 3 && !kill(child, 0));
  EQUAL(WEXITSTATUS(reap(child)), 3);
  FAILS(wait(0), ECHILD);
}

TEST(ignoring_sigchld_leaves_no_zombie) {
  signal(SIGCHLD, SIG_IGN), CHILD();
  FAILS(wait(0), ECHILD);
}

TEST(a_subreaper_adopts_orphans_which_get_their_death_signal) {
  int ends[2], status;
  OK(pipe(ends)), OK(prctl(PR_SET_CHILD_SUBREAPER, 1));
  reap(CHILD(if (!fork()) prctl(PR_SET_PDEATHSIG, SIGTERM), write(ends[1], "x", 1), pause(); expect_read(ends[0], "x")));
  OK(wait(&status));
  EQUAL(status, SIGTERM);
}

TEST(vfork_shares_memory_and_holds_the_parent) {
  static volatile int written;
  if (!vfork()) usleep(20000), written = 1, _exit(0);
  EQUAL(written, 1);
}

TEST(a_pidfd_is_readable_once_its_process_has_ended) {
  int fd;
  struct clone_args arguments = {.flags = CLONE_PIDFD, .pidfd = (long)&fd, .exit_signal = SIGCHLD};
  pid_t child = OK(syscall(SYS_clone3, &arguments, sizeof arguments));
  if (!child) pause();
  EQUAL(events_of(fd, 0), 0);
  OK(syscall(SYS_pidfd_send_signal, fd, SIGKILL, 0, 0));
  EQUAL(events_of(fd, -1), POLLIN);
  EQUAL(reap(child), SIGKILL);
}

TEST(a_proc_directory_serves_as_a_pidfd) {
  count_signal(SIGUSR1, 0);
  FAILS(syscall(SYS_pidfd_send_signal, OK(open("/proc/self/fd", O_RDONLY)), SIGUSR1, 0, 0), EBADF);
  OK(syscall(SYS_pidfd_send_signal, OK(open("/proc/self", O_RDONLY)), SIGUSR1, 0, 0));
  EQUAL(signals, 1);
}

TEST(exec_says_why_it_fails) {
  char *none[] = {"name", 0};
  int fd = file_with("text", "no program");
  FAILS(execv("text", none), EACCES);
  OK(fchmod(fd, 0755));
  FAILS(execv("text", none), ETXTBSY);
  close(fd);
  FAILS(execv("text", none), ENOEXEC);
  close(file_with("text", "#!./missing"));
  FAILS(execv("text", none), ENOENT);
  close(file_with("text", "#!./text"));
  FAILS(execv("text", none), ELOOP);
}

static void *execute_shell(void *pid) { exit(execl("/bin/sh", "sh", "-c", "test $$ = $0", pid, NULL)); }

TEST(a_thread_that_executes_takes_the_process_id) {
  char pid[16];
  pthread_t thread;
  EQUAL(reap(CHILD(sprintf(pid, "%d", getpid()), pthread_create(&thread, 0, execute_shell, pid), pause())), 0);
}

TEST(groups_and_sessions) {
  FAILS(setsid(), EPERM);
  FAILS(setpgid(0, 0), EPERM);
  EQUAL(reap(CHILD(OK(setpgid(0, 0)), CHECK(getpgrp() == getpid() && getsid(0) == getppid()), FAILS(setsid(), EPERM))), 0);
}

TEST(giving_up_root_gives_up_its_rights) {
  if (geteuid()) SKIP("it needs root");
  OK(seteuid(1000));
  FAILS(setgid(5), EPERM);
  OK(seteuid(0)), OK(setuid(1000));
  FAILS(setuid(0), EPERM);
  FAILS(kill(getppid(), 0), EPERM);
  EQUAL(prctl(PR_GET_DUMPABLE), 0);
}

TEST(the_gs_base_is_the_threads_own) {
  static long word = 42;
  long base = 1, loaded;
  OK(syscall(SYS_arch_prctl, ARCH_GET_GS, &base));
  EQUAL(base, 0);
  OK(syscall(SYS_arch_prctl, ARCH_SET_GS, &word));
  EQUAL(reap(CHILD(__asm__ volatile("mov %%gs:0, %0" : "=r"(loaded)); EQUAL(loaded, 42))), 0);
}

TEST(a_seccomp_filter_decides_and_is_inherited) {
  struct sock_filter code[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)), BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_chdir, 0, 1),
      BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EXDEV), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)};
  OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
  OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, code}));
  EQUAL(reap(CHILD(FAILS(chdir("."), EXDEV))), 0);
}

TEST(a_tracer_changes_memory_and_a_syscalls_arguments) {
  static volatile long status = 1;
  struct user_regs_struct registers;
  pid_t child = CHILD(OK(ptrace(PTRACE_TRACEME, 0, 0, 0)), raise(SIGSTOP), _exit(status));
  EQUAL(WSTOPSIG(reap(child)), SIGSTOP);
  OK(ptrace(PTRACE_POKEDATA, child, &status, 20));
  do OK(ptrace(PTRACE_SYSCALL, child, 0, 0)), reap(child), OK(ptrace(PTRACE_GETREGS, child, 0, &registers));
  while (registers.orig_rax != SYS_exit_group);
  registers.rdi += 3;
  OK(ptrace(PTRACE_SETREGS, child, 0, &registers)), OK(ptrace(PTRACE_CONT, child, 0, 0));
  EQUAL(WEXITSTATUS(reap(child)), 23);
}

TEST(a_parent_learns_how_much_memory_its_child_used) {
  struct rusage own, all;
  pid_t parent = getpid();
  OK(wait4(CHILD(memset(OK(mmap(0, 32 << 20, READ_WRITE, ANONYMOUS, -1, 0)), 1, 32 << 20), await_state(parent, 'S')), 0, 0, &own));
  OK(getrusage(RUSAGE_CHILDREN, &all));
  CHECK(own.ru_maxrss >= 30 << 10 && own.ru_minflt > 0 && all.ru_maxrss == own.ru_maxrss);
}

TEST(a_pidfd_tells_how_its_process_ended) {
  enum { PIDS = 1, EXIT = 8 };
  struct { uint64_t mask, cgroup; int pid, tgid, parent, ids[8], status; } info = {EXIT};
  pid_t child = CHILD(pause());
  int fd = OK(syscall(SYS_pidfd_open, child, 0)), refused = ioctl(fd, _IOWR(0xff, 11, info), &info);
  kill(child, SIGKILL), reap(child);
  if (refused) SKIP("this kernel has no PIDFD_GET_INFO");
  CHECK((info.mask & (PIDS | EXIT)) == PIDS && info.pid == child && info.parent == getpid() && info.ids[0] == getuid());
  info.mask = 0;
  FAILS(ioctl(fd, _IOWR(0xff, 11, info), &info), ESRCH);
  info.mask = EXIT;
  if (ioctl(fd, _IOWR(0xff, 11, info), &info)) SKIP("this kernel has no PIDFD_INFO_EXIT");
  CHECK(info.mask & EXIT && info.status == SIGKILL);
}

TEST(a_stopped_process_can_be_examined_as_soon_as_it_is_attached) {
  pid_t child = CHILD(raise(SIGSTOP));
  OK(waitpid(child, 0, WUNTRACED)), OK(ptrace(PTRACE_ATTACH, child, 0, 0));
  OK(ptrace(PTRACE_POKEUSER, child, offsetof(struct user, u_debugreg[1]), PAGE));
  EQUAL(ptrace(PTRACE_PEEKUSER, child, offsetof(struct user, u_debugreg[1]), 0), PAGE);
  kill(child, SIGKILL);
}

TEST(choosing_an_id_needs_privilege) {
  struct clone_args arguments = {.set_tid = (long)&(pid_t){30000}, .set_tid_size = 1};
  enter_user_namespace(0);
  FAILS(syscall(SYS_clone3, &arguments, sizeof arguments), EPERM);
}
