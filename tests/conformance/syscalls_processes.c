#include "syscalls.h"
#include <asm/prctl.h>
#include <linux/filter.h>
#include <linux/futex.h>
#include <linux/kcmp.h>
#include <linux/membarrier.h>
#include <linux/sched.h>
#include <linux/seccomp.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/uio.h>

static int pidfd_of(pid_t pid) { return OK(syscall(SYS_pidfd_open, pid, 0)); }
static void in_thread(void *(*run)(void *), long argument) {
  pthread_t thread;
  CHECK(!pthread_create(&thread, 0, run, (void *)argument) && !pthread_join(thread, 0));
}
static int *shared_words(void) { return OK(mmap(0, PAGE, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0)); }
// A child that no other process may look into.
static pid_t guarded_child(void) { return OK(prctl(PR_SET_DUMPABLE, 0)), idle_child(); }
static void exits_with_7(long child) {
  if (!child) *buffer = 1, _exit(7);
  CHECK(reap(child) == W_EXITCODE(7, 0) && !*buffer);
}

SYSCALL(fork) { exits_with_7(CALL()); }
SYSCALL(vfork) {
  static volatile int seen;
  pid_t child = vfork();
  if (!child) seen = 1, _exit(7);
  CHECK(seen && reap(child) == W_EXITCODE(7, 0));
}
SYSCALL(clone) {
  int told, fd = plain(O_RDONLY), child = CALL((long)CLONE_FILES | CLONE_PARENT_SETTID | SIGCHLD, NULL, &told);
  if (!child) close(fd);
  exits_with_7(child), EQUAL(told, child), FAILS(close(fd), EBADF);
  ERROR(EINVAL, (long)CLONE_THREAD, NULL), ERROR(EINVAL, (long)CLONE_SIGHAND, NULL), ERROR(EINVAL, (long)CLONE_FS | CLONE_NEWNS, NULL);
  ERROR(EINVAL, (long)CLONE_FS | CLONE_NEWUSER, NULL), ERROR(EPERM, (long)CLONE_NEWPID, NULL);
}
SYSCALL(clone3) {
  int pidfd = -1;
  struct clone_args arguments[2] = {{CLONE_PIDFD, (long)&pidfd, .exit_signal = SIGCHLD}, {1}};
  exits_with_7(CALL(arguments, sizeof *arguments)), CHECK(closes_on_exec(pidfd));
  ERROR(EINVAL, arguments, 8L), ERROR(E2BIG, arguments, sizeof arguments), ERROR(EFAULT, BAD, sizeof *arguments);
  ERROR(EINVAL, &(struct clone_args){.exit_signal = 999}, sizeof *arguments), ERROR(EINVAL, &(struct clone_args){.stack_size = 1}, sizeof *arguments);
  ERROR(EINVAL, &(struct clone_args){CLONE_SIGHAND | CLONE_VM | CLONE_CLEAR_SIGHAND}, sizeof *arguments);
}
static void *leave_directory(void *number) { return OK(syscall((long)number, (long)CLONE_FS)), OK(chdir("/")), NULL; }
SYSCALL(unshare) { in_thread(leave_directory, number), plain(O_RDONLY), ERROR(EINVAL, 1L), ERROR(EPERM, (long)CLONE_NEWUTS); }
SYSCALL(setns) {
  ERROR(EPERM, open("/proc/self/ns/uts", O_RDONLY), 0), enter_user_namespace(CLONE_NEWUTS), OK(sethostname("first", 5));
  int first = OK(open("/proc/self/ns/uts", O_RDONLY));
  OK(unshare(CLONE_NEWUTS)), OK(sethostname("second", 6)), CALL(first, CLONE_NEWUTS), OK(gethostname(buffer, 9)), CHECK(!strcmp(buffer, "first"));
  ERROR(EINVAL, first, CLONE_NEWNET), ERROR(EINVAL, plain(O_RDONLY), 0), ERROR(EBADF, CLOSED, 0), ERROR(EINVAL, open("/proc/self/ns/user", O_RDONLY), 0);
}
// The suite itself, which exits with 7 when it is told to.
static char *exit_7[] = {"conformance", "--exit", "7", NULL};
SYSCALL(execve) {
  EQUAL(reap(CHILD(CALL("/proc/self/exe", exit_7, NULL))), W_EXITCODE(7, 0));
  PATH_ERRORS(path, exit_7, NULL);
  ERROR(EACCES, "plain", exit_7, NULL), ERROR(EACCES, ".", exit_7, NULL), ERROR(EFAULT, "/proc/self/exe", BAD, NULL);
  ERROR(E2BIG, "/proc/self/exe", (char *[]){memset(new_pages(41), 'x', 40 * PAGE), NULL}, NULL);
  OK(chmod("plain", 0755)), ERROR(ENOEXEC, "plain", exit_7, NULL);
  int writer = file_with("plain", "#!missing\n");
  ERROR(ETXTBSY, "plain", exit_7, NULL), close(writer), ERROR(ENOENT, "plain", exit_7, NULL);
}
SYSCALL(execveat) {
  EQUAL(reap(CHILD(CALL(open("/proc/self/exe", O_PATH), "", exit_7, NULL, AT_EMPTY_PATH))), W_EXITCODE(7, 0));
  AT_ERRORS(at, path, exit_7, NULL, 0);
  ERROR(ELOOP, AT_FDCWD, "/proc/self/exe", exit_7, NULL, AT_SYMLINK_NOFOLLOW), ERROR(EINVAL, AT_FDCWD, "/proc/self/exe", exit_7, NULL, BAD_FLAG);
}
static void *end_with_7(void *number) { return (void *)syscall((long)number, 0x107); }
SYSCALL(exit) { EQUAL(reap(CHILD(in_thread(end_with_7, number), RAW(0x108))), W_EXITCODE(8, 0)); }
SYSCALL(exit_group) { EQUAL(reap(CHILD(in_thread(end_with_7, number))), W_EXITCODE(7, 0)); }
SYSCALL(wait4) {
  int status, child = idle_child();
  GIVES(0, -1, NULL, WNOHANG, NULL), kill(child, SIGSTOP), GIVES(child, 0, &status, WUNTRACED, NULL), EQUAL(status, W_STOPCODE(SIGSTOP));
  kill(child, SIGKILL), GIVES(child, child, &status, 0, buffer), EQUAL(status, SIGKILL);
  ERROR(ECHILD, -1, NULL, 0, NULL), ERROR(EINVAL, -1, NULL, WEXITED, NULL), ERROR(ESRCH, INT32_MIN, NULL, 0, NULL);
  ERROR(EFAULT, CHILD(), BAD, 0, NULL), idle_child(), interrupt_waits(), ERROR(EINTR, -1, NULL, 0, NULL);
}
SYSCALL(waitid) {
  siginfo_t info;
  pid_t child = CHILD(exit(7));
  CALL(P_PIDFD, pidfd_of(child), &info, WEXITED | WNOWAIT, NULL), CALL(P_PID, child, &info, WEXITED, NULL);
  CHECK(info.si_pid == child && info.si_code == CLD_EXITED && info.si_status == 7 && info.si_signo == SIGCHLD);
  ERROR(ECHILD, P_ALL, 0, &info, WEXITED, NULL), ERROR(EINVAL, P_ALL, 0, &info, WNOHANG, NULL), ERROR(EINVAL, 99, 0, &info, WEXITED, NULL);
  ERROR(EBADF, P_PIDFD, CLOSED, &info, WEXITED, NULL), ERROR(EAGAIN, P_PIDFD, syscall(SYS_pidfd_open, idle_child(), O_NONBLOCK), &info, WEXITED, NULL);
}
SYSCALL(pidfd_open) {
  int child = idle_child(), fd = CALL(child, 0);
  CHECK(closes_on_exec(fd) && !events_of(fd, 1)), kill(child, SIGKILL), CHECK(events_of(fd, -1) & POLLIN);
  ERROR(ESRCH, NO_PID, 0), ERROR(EINVAL, 0, 0), ERROR(EINVAL, getpid(), 1), use_up_descriptors(), ERROR(EMFILE, getpid(), 0);
}
SYSCALL(pidfd_getfd) {
  int file = plain(O_RDONLY), child = pidfd_of(idle_child()), copy = CALL(child, file, 0);
  CHECK(closes_on_exec(copy)), expect_read(copy, "hello"), expect_read(file, "");
  ERROR(EBADF, child, CLOSED, 0), ERROR(EBADF, file, file, 0), ERROR(EINVAL, child, file, 1), ERROR(EPERM, pidfd_of(guarded_child()), file, 0);
}
SYSCALL(getpid) { OK(readlink("/proc/self", buffer, 99)), GIVES(atoi(buffer)); }
static void *has_own_id(void *number) { return CHECK(syscall((long)number) != getpid()), NULL; }
SYSCALL(gettid) { GIVES(getpid()), in_thread(has_own_id, number); }
SYSCALL(getppid) {
  pid_t parent = getpid();
  EQUAL(reap(CHILD(GIVES(parent))), 0);
}
SYSCALL(getpgrp) { GIVES(getpid()), EQUAL(reap(CHILD(GIVES(getppid()))), 0); }
SYSCALL(getpgid) { GIVES(getpid(), 0), GIVES(getpid(), idle_child()), ERROR(ESRCH, NO_PID); }
SYSCALL(setpgid) {
  pid_t child = idle_child();
  CALL(child, 0), EQUAL(getpgid(child), child), CALL(child, getpid()), EQUAL(getpgid(child), getpid());
  ERROR(EPERM, 0, 0), ERROR(EPERM, child, NO_PID), ERROR(EINVAL, child, -1), ERROR(ESRCH, getppid(), 0);
}
SYSCALL(getsid) { GIVES(getpid(), 0), GIVES(getpid(), idle_child()), ERROR(ESRCH, NO_PID); }
SYSCALL(setsid) { ERROR(EPERM), EQUAL(reap(CHILD(GIVES(getpid()), CHECK(getsid(0) == getpid() && getpgrp() == getpid()))), 0); }
static volatile int cleared = 1;
static void *set_cleared(void *number) { return EQUAL(syscall((long)number, &cleared), gettid()), (void *)syscall(SYS_exit, 0); }
SYSCALL(set_tid_address) {
  EQUAL(pthread_create(&(pthread_t){0}, 0, set_cleared, (void *)number), 0);
  while (cleared) syscall(SYS_futex, &cleared, FUTEX_WAIT, 1, NULL);
}
SYSCALL(set_robust_list) {
  struct robust_list *entry = (void *)shared_words();
  struct robust_list_head head = {{entry}, sizeof *entry};
  int *word = (int *)(entry + 1);
  entry->next = &head.list, EQUAL(reap(CHILD(*word = gettid(), CALL(&head, sizeof head))), 0), EQUAL(*word, FUTEX_OWNER_DIED);
  ERROR(EINVAL, &head, 1L);
}
SYSCALL(get_robust_list) {
  void *head;
  size_t size;
  OK(syscall(SYS_set_robust_list, buffer, 24L)), CALL(0, &head, &size), CHECK(head == buffer && size == 24);
  ERROR(ESRCH, NO_PID, &head, &size), ERROR(EFAULT, 0, BAD, &size), ERROR(EPERM, guarded_child(), &head, &size);
}
SYSCALL(arch_prctl) {
  void *base;
  CALL(ARCH_GET_FS, &base), CHECK(base == __builtin_thread_pointer()), CALL(ARCH_SET_GS, buffer), CALL(ARCH_GET_GS, &base), CHECK(base == buffer);
  ERROR(EINVAL, 0, 0L), ERROR(EFAULT, ARCH_GET_FS, BAD), ERROR(EPERM, ARCH_SET_GS, 1L << 60);
}
SYSCALL(personality) {
  long old = CALL(ADDR_NO_RANDOMIZE);
  GIVES(ADDR_NO_RANDOMIZE, 0xffffffff), GIVES(ADDR_NO_RANDOMIZE, old), GIVES(old, 0xffffffff);
}
SYSCALL(prctl) {
  int value;
  CALL(PR_SET_NAME, "a name that is too long"), CALL(PR_GET_NAME, buffer), CHECK(!strcmp(buffer, "a name that is "));
  CALL(PR_SET_PDEATHSIG, (long)SIGHUP), CALL(PR_GET_PDEATHSIG, &value), EQUAL(value, SIGHUP), CALL(PR_SET_DUMPABLE, 0L), GIVES(0, PR_GET_DUMPABLE);
  CALL(PR_SET_CHILD_SUBREAPER, 1L), CALL(PR_GET_CHILD_SUBREAPER, &value), EQUAL(value, 1), CALL(PR_SET_TIMERSLACK, 7L), GIVES(7, PR_GET_TIMERSLACK);
  CALL(PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L), GIVES(1, PR_GET_NO_NEW_PRIVS, 0L, 0L, 0L, 0L), CALL(PR_SET_KEEPCAPS, 1L), GIVES(1, PR_GET_KEEPCAPS);
  ERROR(EINVAL, 9999), ERROR(EINVAL, PR_SET_PDEATHSIG, 999L), ERROR(EINVAL, PR_SET_DUMPABLE, 2L), ERROR(EINVAL, PR_SET_NO_NEW_PRIVS, 0L, 0L, 0L, 0L);
  ERROR(EINVAL, PR_CAPBSET_READ, 999L), ERROR(EFAULT, PR_SET_NAME, BAD), ERROR(EPERM, PR_CAPBSET_DROP, 0L), ERROR(EPERM, PR_SET_SECUREBITS, 1L);
}
SYSCALL(seccomp) {
  struct sock_filter code[] = {
    BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_getpgid, 0, 1),
    BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EDOM), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
  };
  struct sock_fprog program = {4, code};
  if (!prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0)) ERROR(EACCES, SECCOMP_SET_MODE_FILTER, 0, &program);
  OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)), CALL(SECCOMP_SET_MODE_FILTER, 0, &program), FAILS(getpgid(0), EDOM);
  ERROR(EINVAL, 99, 0, NULL), ERROR(EINVAL, SECCOMP_SET_MODE_FILTER, BAD_FLAG, &program), ERROR(EINVAL, SECCOMP_SET_MODE_FILTER, 0, &(struct sock_fprog){2, code});
  ERROR(EFAULT, SECCOMP_SET_MODE_FILTER, 0, BAD), ERROR(EINVAL, SECCOMP_SET_MODE_STRICT, 0, NULL), ERROR(EOPNOTSUPP, SECCOMP_GET_ACTION_AVAIL, 0, &(int){1});
}
SYSCALL(ptrace) {
  long word;
  pid_t child = CHILD(CALL((long)PTRACE_TRACEME), ERROR(EPERM, (long)PTRACE_TRACEME), raise(SIGSTOP), exit(*buffer));
  EQUAL(reap(child), W_STOPCODE(SIGSTOP)), CALL((long)PTRACE_POKEDATA, child, buffer, 7L), CALL((long)PTRACE_PEEKDATA, child, buffer, &word), EQUAL(word, 7);
  ERROR(EIO, (long)PTRACE_PEEKDATA, child, BAD, &word), ERROR(EIO, 9999L, child), ERROR(EIO, (long)PTRACE_CONT, child, 0L, 999L);
  ERROR(EINVAL, (long)PTRACE_SETOPTIONS, child, 0L, (long)BAD_FLAG), ERROR(ESRCH, (long)PTRACE_CONT, idle_child(), 0L, 0L), ERROR(EPERM, (long)PTRACE_ATTACH, getpid());
  CALL((long)PTRACE_CONT, child, 0L, 0L), EQUAL(reap(child), W_EXITCODE(7, 0));
}
static void transfer_case(long number, int expected) {
  buffer[0] = 1, buffer[1] = 2;
  struct iovec local = {buffer, 1}, remote = {buffer + 1, 1};
  GIVES(1, getpid(), &local, 1L, &remote, 1L, 0L), CHECK(buffer[0] == expected && buffer[1] == expected);
  ERROR(ESRCH, NO_PID, &local, 1L, &remote, 1L, 0L), ERROR(EINVAL, getpid(), &local, 1L, &remote, 1L, 1L), ERROR(EINVAL, getpid(), buffer, 1025L, &remote, 1L, 0L);
  ERROR(EFAULT, getpid(), &local, 1L, &(struct iovec){BAD, 1}, 1L, 0L), ERROR(EPERM, guarded_child(), &local, 1L, &remote, 1L, 0L);
}
SYSCALL(process_vm_readv) { transfer_case(number, 2); }
SYSCALL(process_vm_writev) { transfer_case(number, 1); }
SYSCALL(kcmp) {
  long file = plain(O_RDONLY), other = plain(O_RDONLY), own = getpid(), child = idle_child();
  if (RAW(own, own, KCMP_VM) && errno == ENOSYS && !access("/proc/kallsyms", F_OK)) SKIP("this Linux is built without kcmp");
  GIVES(0, own, child, KCMP_FILE, file, file), CHECK(CALL(own, child, KCMP_FILE, file, other) && CALL(own, child, KCMP_VM));
  ERROR(EBADF, own, child, KCMP_FILE, file, (long)CLOSED), ERROR(EINVAL, own, child, 99), ERROR(ESRCH, own, NO_PID, KCMP_VM), ERROR(EPERM, own, guarded_child(), KCMP_VM);
}
SYSCALL(futex) {
  int *words = shared_words(), child = CHILD(CALL(words, FUTEX_WAIT, 0, NULL));
  while (!CALL(words, FUTEX_CMP_REQUEUE, 0, 1L, words + 1, 0)) usleep(1000);
  GIVES(0, words, FUTEX_WAKE, 1), GIVES(1, words + 1, FUTEX_WAKE, 1), EQUAL(reap(child), 0);
  ERROR(EAGAIN, words, FUTEX_WAIT, 1, NULL), ERROR(ETIMEDOUT, words, FUTEX_WAIT, 0, SOON), ERROR(EINVAL, words, FUTEX_WAIT, 0, BAD_TIME), ERROR(EFAULT, BAD, FUTEX_WAIT, 0, NULL);
  ERROR(EINVAL, (char *)words + 1, FUTEX_WAKE, 1), ERROR(EINVAL, words, FUTEX_WAKE_BITSET, 1, NULL, NULL, 0), ERROR(ENOSYS, words, 99), ERROR(EPERM, words, FUTEX_UNLOCK_PI);
  CALL(words, FUTEX_LOCK_PI, 0, NULL), EQUAL(*words, gettid()), ERROR(EDEADLK, words, FUTEX_LOCK_PI, 0, NULL), words[1] = NO_PID, ERROR(ESRCH, words + 1, FUTEX_LOCK_PI, 0, NULL);
  interrupt_waits(), ERROR(EINTR, words + 2, FUTEX_WAIT, 0, NULL);
}
SYSCALL(futex_waitv) {
  int *words = shared_words();
  struct futex_waitv all[] = {{0, (long)words, FUTEX_32}, {0, (long)(words + 1), FUTEX_32}};
  pid_t child = CHILD(GIVES(1, all, 2, 0, NULL, 0));
  while (!syscall(SYS_futex, words + 1, FUTEX_WAKE, 1)) usleep(1000);
  EQUAL(reap(child), 0), ERROR(ETIMEDOUT, all, 2, 0, NOW, CLOCK_MONOTONIC), ERROR(EINVAL, all, 0, 0, NULL, 0), ERROR(EINVAL, all, 2, 1, NULL, 0);
  ERROR(EINVAL, all, 2, 0, NOW, CLOCK_TAI), ERROR(EFAULT, BAD, 1, 0, NULL, 0), all[1].val = 1, ERROR(EAGAIN, all, 2, 0, NULL, 0);
}
SYSCALL(futex_wait) {
  int *word = shared_words(), child = CHILD(CALL(word, 0L, 1L, FUTEX_32, NULL, 0));
  while (!syscall(SYS_futex, word, FUTEX_WAKE, 1)) usleep(1000);
  EQUAL(reap(child), 0), ERROR(EAGAIN, word, 1L, 1L, FUTEX_32, NULL, 0), ERROR(ETIMEDOUT, word, 0L, 1L, FUTEX_32, NOW, CLOCK_REALTIME);
  ERROR(EINVAL, word, 0L, 1L, 0, NULL, 0), ERROR(EINVAL, word, 0L, 1L, FUTEX_32, BAD_TIME, CLOCK_REALTIME), ERROR(EFAULT, BAD, 0L, 1L, FUTEX_32, NULL, 0);
}
SYSCALL(futex_wake) {
  int *word = shared_words(), child = CHILD(OK(syscall(SYS_futex, word, FUTEX_WAIT, 0, NULL)));
  while (!CALL(word, 1L, 1, FUTEX_32)) usleep(1000);
  EQUAL(reap(child), 0), ERROR(EINVAL, word, 0L, 1, FUTEX_32), ERROR(EINVAL, (char *)word + 1, 1L, 1, FUTEX_32), ERROR(EFAULT, BAD, 1L, 1, FUTEX_32);
}
SYSCALL(futex_requeue) {
  int *words = shared_words(), child = CHILD(OK(syscall(SYS_futex, words, FUTEX_WAIT, 0, NULL)));
  struct futex_waitv pair[] = {{0, (long)words, FUTEX_32}, {0, (long)(words + 1), FUTEX_32}};
  while (!CALL(pair, 0, 0, 1)) usleep(1000);
  CHECK(syscall(SYS_futex, words + 1, FUTEX_WAKE, 1) == 1 && !reap(child));
  ERROR(EINVAL, NULL, 0, 0, 1), ERROR(EINVAL, pair, 1, 0, 1), ERROR(EINVAL, pair, 0, -1, 1), pair->val = 1, ERROR(EAGAIN, pair, 0, 0, 1);
}
SYSCALL(membarrier) {
  CHECK(CALL(MEMBARRIER_CMD_QUERY, 0) & MEMBARRIER_CMD_PRIVATE_EXPEDITED), ERROR(EPERM, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0);
  CALL(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0), CALL(MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0), ERROR(EINVAL, BAD_FLAG, 0), ERROR(EINVAL, MEMBARRIER_CMD_QUERY, 1);
}
