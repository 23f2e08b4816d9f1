#include "syscalls.h"
#include <sys/random.h>
#include <sys/sysinfo.h>
#include <sys/utsname.h>

enum { IOPRIO_PROCESS = 1, IOPRIO_REALTIME = 1 << 13, IOPRIO_IDLE = 3 << 13, NO_POLICY = 99 };
struct attributes { uint32_t size, policy; uint64_t flags; int32_t nice; uint32_t priority; uint64_t times[3]; };
static struct utsname names;
static struct rlimit limit;
static struct sched_param parameter;

static void forbid(int resource) { OK(setrlimit(resource, &(struct rlimit){0, 0})); }
static void name_case(long number, const char *field) {
  ERROR(EPERM, "name", 4), enter_user_namespace(CLONE_NEWUTS), CALL("name!", 4), OK(uname(&names)), CHECK(!strcmp(field, "name"));
  ERROR(EINVAL, buffer, 65), ERROR(EINVAL, buffer, -1), ERROR(EFAULT, BAD, 1);
}

SYSCALL(uname) {
  CALL(&names), CHECK(!strcmp(names.sysname, "Linux") && !strcmp(names.machine, "x86_64")), ERROR(EFAULT, BAD);
  CHECK(!strncmp(text_of("/proc/sys/kernel/osrelease"), names.release, strlen(names.release)));
}
SYSCALL(sethostname) { name_case(number, names.nodename); }
SYSCALL(setdomainname) { name_case(number, names.domainname); }
SYSCALL(sysinfo) {
  struct sysinfo info;
  CALL(&info), CHECK(info.totalram >= info.freeram && info.totalram && info.procs && info.mem_unit), ERROR(EFAULT, BAD);
}
// Whether the log may be read is the host's setting.
SYSCALL(syslog) { ERROR(EPERM, 5, NULL, 0), ERROR(EPERM, 8, NULL, 1), CHECK(RAW(10, NULL, 0) >= 0 || errno == EPERM); }
SYSCALL(vhangup) { ERROR(EPERM); }
SYSCALL(getrandom) {
  GIVES(32, buffer, 32L, 0), GIVES(32, buffer + 32, 32L, GRND_NONBLOCK), CHECK(memcmp(buffer, buffer + 32, 32));
  ERROR(EINVAL, buffer, 1L, 8), ERROR(EINVAL, buffer, 1L, GRND_RANDOM | GRND_INSECURE), ERROR(EFAULT, BAD, 1L, 0);
}
SYSCALL(getcpu) {
  cpu_set_t allowed;
  unsigned cpu = -1, node = -1;
  CALL(&cpu, &node, NULL), OK(sched_getaffinity(0, sizeof allowed, &allowed)), CHECK(CPU_ISSET(cpu, &allowed) && node != -1), CALL(NULL, NULL, NULL), ERROR(EFAULT, BAD, NULL, NULL);
}
SYSCALL(getrlimit) {
  OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){20, 30})), CALL(RLIMIT_NOFILE, &limit), CHECK(limit.rlim_cur == 20 && limit.rlim_max == 30);
  ERROR(EINVAL, 99, &limit), ERROR(EFAULT, RLIMIT_NOFILE, BAD);
}
SYSCALL(setrlimit) {
  CALL(RLIMIT_NOFILE, &(struct rlimit){20, 30}), FAILS(dup2(1, 20), EBADF), CALL(RLIMIT_NOFILE, &(struct rlimit){30, 30}), OK(dup2(1, 20));
  ERROR(EPERM, RLIMIT_NOFILE, &(struct rlimit){30, 31}), ERROR(EINVAL, RLIMIT_NOFILE, &(struct rlimit){2, 1}), ERROR(EINVAL, 99, &limit), ERROR(EFAULT, RLIMIT_NOFILE, BAD);
}
SYSCALL(prlimit64) {
  pid_t child = idle_child();
  CALL(child, RLIMIT_NOFILE, &(struct rlimit){20, 30}, NULL), CALL(child, RLIMIT_NOFILE, &(struct rlimit){10, 10}, &limit), EQUAL(limit.rlim_cur, 20);
  ERROR(EPERM, child, RLIMIT_NOFILE, &limit, NULL), CALL(0, RLIMIT_NOFILE, NULL, &limit), CHECK(limit.rlim_cur > 30), ERROR(ESRCH, NO_PID, RLIMIT_NOFILE, NULL, &limit), ERROR(EINVAL, 0, 99, NULL, &limit);
}
SYSCALL(getrusage) {
  struct rusage used;
  CALL(RUSAGE_CHILDREN, &used), EQUAL(used.ru_maxrss, 0), memset(new_pages(256), 1, 256 * PAGE), CALL(RUSAGE_SELF, &used), CHECK(used.ru_maxrss >= 512);
  CALL(RUSAGE_THREAD, &used), ERROR(EINVAL, 9, &used), ERROR(EFAULT, RUSAGE_SELF, BAD);
}
SYSCALL(getpriority) { OK(setpriority(PRIO_PROCESS, 0, 19)), GIVES(1, PRIO_PROCESS, 0), GIVES(1, PRIO_PGRP, 0), ERROR(EINVAL, 9, 0), ERROR(ESRCH, PRIO_PROCESS, NO_PID); }
SYSCALL(setpriority) {
  forbid(RLIMIT_NICE), CALL(PRIO_PROCESS, 0, 99), EQUAL(getpriority(PRIO_PROCESS, 0), 19), ERROR(EACCES, PRIO_PROCESS, 0, 18), ERROR(EINVAL, 9, 0, 0), ERROR(ESRCH, PRIO_PROCESS, NO_PID, 19);
}
SYSCALL(ioprio_get) { OK(syscall(SYS_ioprio_set, IOPRIO_PROCESS, 0, IOPRIO_IDLE)), GIVES(IOPRIO_IDLE, IOPRIO_PROCESS, 0), ERROR(EINVAL, 9, 0), ERROR(ESRCH, IOPRIO_PROCESS, NO_PID); }
SYSCALL(ioprio_set) {
  CALL(IOPRIO_PROCESS, 0, IOPRIO_IDLE), EQUAL(syscall(SYS_ioprio_get, IOPRIO_PROCESS, idle_child()), IOPRIO_IDLE);
  ERROR(EPERM, IOPRIO_PROCESS, 0, IOPRIO_REALTIME), ERROR(EINVAL, IOPRIO_PROCESS, 0, 5 << 13), ERROR(ESRCH, IOPRIO_PROCESS, NO_PID, IOPRIO_IDLE);
}
SYSCALL(sched_yield) { GIVES(0); }
SYSCALL(sched_getaffinity) {
  long size = CALL(0, sizeof(cpu_set_t), buffer);
  CHECK(size > 0 && size % 8 == 0 && CPU_COUNT((cpu_set_t *)buffer)), ERROR(EINVAL, 0, 7, buffer), ERROR(ESRCH, NO_PID, size, buffer), ERROR(EFAULT, 0, size, BAD);
}
SYSCALL(sched_setaffinity) {
  cpu_set_t one = {0}, found;
  ERROR(EINVAL, 0, sizeof one, &one), CPU_SET(sched_getcpu(), &one), CALL(0, sizeof one, &one), OK(sched_getaffinity(0, sizeof found, &found)), CHECK(CPU_EQUAL(&one, &found));
  ERROR(ESRCH, NO_PID, sizeof one, &one), ERROR(EFAULT, 0, sizeof one, BAD);
}
SYSCALL(sched_getscheduler) { OK(sched_setscheduler(0, SCHED_BATCH, &parameter)), GIVES(SCHED_BATCH, 0), ERROR(EINVAL, -1), ERROR(ESRCH, NO_PID); }
SYSCALL(sched_setscheduler) {
  CALL(0, SCHED_BATCH | SCHED_RESET_ON_FORK, &parameter), EQUAL(sched_getscheduler(0), SCHED_BATCH | SCHED_RESET_ON_FORK), ERROR(EPERM, 0, SCHED_BATCH, &parameter);
  ERROR(EINVAL, 0, NO_POLICY, &parameter), ERROR(EINVAL, 0, SCHED_OTHER, NULL), ERROR(EINVAL, 0, SCHED_FIFO, &parameter), ERROR(ESRCH, NO_PID, SCHED_OTHER, &parameter);
  forbid(RLIMIT_RTPRIO), ERROR(EPERM, 0, SCHED_FIFO | SCHED_RESET_ON_FORK, &(struct sched_param){1});
}
SYSCALL(sched_getparam) { parameter.sched_priority = 9, CALL(0, &parameter), EQUAL(parameter.sched_priority, 0), ERROR(EINVAL, 0, NULL), ERROR(ESRCH, NO_PID, &parameter); }
SYSCALL(sched_setparam) { CALL(0, &parameter), ERROR(EINVAL, 0, &(struct sched_param){1}), ERROR(EINVAL, -1, &parameter), ERROR(ESRCH, NO_PID, &parameter), ERROR(EFAULT, 0, BAD); }
SYSCALL(sched_getattr) {
  struct attributes found;
  OK(setpriority(PRIO_PROCESS, 0, 19)), CALL(0, &found, sizeof found, 0), CHECK(found.size == sizeof found && found.nice == 19);
  ERROR(EINVAL, 0, &found, 8, 0), ERROR(EINVAL, 0, &found, sizeof found, BAD_FLAG), ERROR(ESRCH, NO_PID, &found, sizeof found, 0);
}
SYSCALL(sched_setattr) {
  struct attributes wanted = {sizeof wanted, SCHED_BATCH, .nice = 19};
  CALL(0, &wanted, 0), CHECK(sched_getscheduler(0) == SCHED_BATCH && getpriority(PRIO_PROCESS, 0) == 19), ERROR(EINVAL, 0, &wanted, 1), ERROR(ESRCH, NO_PID, &wanted, 0);
  forbid(RLIMIT_NICE), wanted.nice = 0, ERROR(EPERM, 0, &wanted, 0), wanted.size = 8, ERROR(E2BIG, 0, &wanted, 0);
}
SYSCALL(sched_get_priority_max) { GIVES(99, SCHED_FIFO), GIVES(0, SCHED_OTHER), ERROR(EINVAL, NO_POLICY); }
SYSCALL(sched_get_priority_min) { GIVES(1, SCHED_RR), GIVES(0, SCHED_IDLE), ERROR(EINVAL, NO_POLICY); }
SYSCALL(sched_rr_get_interval) {
  struct timespec slice = {9};
  CALL(0, &slice), EQUAL(slice.tv_sec, 0), ERROR(EINVAL, -1, &slice), ERROR(ESRCH, NO_PID, &slice), ERROR(EFAULT, 0, BAD);
}
