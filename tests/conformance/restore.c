// What CONFIG_CHECKPOINT_RESTORE adds: a process can choose ids, and describe itself anew.
#include "check.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/auxv.h>
#include <sys/msg.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>

static void require_option(void) {
  if (access("/proc/sys/kernel/ns_last_pid", F_OK)) SKIP("this kernel has no CONFIG_CHECKPOINT_RESTORE");
}

static void set(const char *path, const char *text) {
  int fd = open(path, O_WRONLY);
  if (fd < 0 && errno == EROFS) SKIP("/proc/sys is read-only");
  OK(write(fd, text, strlen(text)));
}

TEST(the_next_ids_can_be_chosen) {
  require_option(), enter_user_namespace(CLONE_NEWIPC | CLONE_NEWPID);
  CHECK(!strcmp(text_of("/proc/sys/kernel/msg_next_id"), "-1\n")), set("/proc/sys/kernel/msg_next_id", "65543");
  EQUAL(msgget(IPC_PRIVATE, 0600), 65543), CHECK(!strcmp(text_of("/proc/sys/kernel/msg_next_id"), "-1\n"));
  set("/proc/sys/kernel/msg_next_id", "65543"), EQUAL(msgget(IPC_PRIVATE, 0600), 65544);
  EQUAL(reap(CHILD(set("/proc/sys/kernel/ns_last_pid", "41"), EQUAL(CHILD(), 42), CHECK(!strcmp(text_of("/proc/sys/kernel/ns_last_pid"), "42\n")))), 0);
}

TEST(a_process_can_move_its_arguments) {
  char *title = strdup("new title");
  unsigned size;
  uint64_t vector[128] = {0}, start = (long)title, end = start + 10, heap = (long)sbrk(0);
  require_option(), OK(prctl(PR_SET_MM, PR_SET_MM_MAP_SIZE, &size, 0, 0)), EQUAL(size, sizeof(struct prctl_mm_map));
  struct prctl_mm_map map = {start, end, start, end, heap, heap, start, end, start, end, end, .exe_fd = -1};
  FAILS(prctl(PR_SET_MM, PR_SET_MM_MAP, &map, size, 0), EINVAL);
  map.arg_start = start, map.arg_end = end, map.auxv = (__u64[]){AT_PAGESZ, 7, 0, 0}, map.auxv_size = 32;
  OK(prctl(PR_SET_MM, PR_SET_MM_MAP, &map, size, 0)), CHECK(!strcmp(text_of("/proc/self/cmdline"), title));
  EQUAL(read(OK(open("/proc/self/auxv", O_RDONLY)), vector, sizeof vector), 32), EQUAL(vector[1], 7);
  enter_user_namespace(0), FAILS(prctl(PR_SET_MM, PR_SET_MM_ARG_START, start + 4, 0, 0), EPERM);
}

TEST(timers_are_listed) {
  char wanted[128];
  int id;
  require_option();
  OK(syscall(SYS_timer_create, CLOCK_MONOTONIC, &(struct sigevent){.sigev_signo = SIGUSR1, .sigev_value.sival_ptr = (void *)0xab}, &id));
  sprintf(wanted, "ID: %d\nsignal: 10/00000000000000ab\nnotify: signal/pid.%d\nClockID: 1\n", id, getpid());
  CHECK(!strcmp(text_of("/proc/self/timers"), wanted));
}

TEST(a_tracer_can_read_seccomp_filters) {
  struct sock_filter allow[] = {BPF_STMT(BPF_LD | BPF_IMM, 7), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)}, found[2];
  if (geteuid() || unshare(CLONE_NEWUTS)) SKIP("it needs root");
  require_option();
  pid_t child = CHILD(OK(ptrace(PTRACE_TRACEME, 0, 0, 0)), OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){2, allow})), raise(SIGSTOP));
  OK(waitpid(child, 0, 0));
  long count = ptrace(PTRACE_SECCOMP_GET_FILTER, child, 0, found);
  if (prctl(PR_GET_SECCOMP)) {
    FAILS(count, EACCES);
  } else {
    EQUAL(count, 2), CHECK(!memcmp(found, allow, sizeof allow)), FAILS(ptrace(PTRACE_SECCOMP_GET_FILTER, child, 1, found), ENOENT);
  }
  kill(child, SIGKILL), reap(child);
}
