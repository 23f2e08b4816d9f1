#include "syscalls.h"
#include <linux/capability.h>
#include <linux/landlock.h>
#include <sys/prctl.h>

// The real, effective, saved or file system id, as /proc shows it.
static long id(const char *kind, int index) {
  long ids[4];
  EQUAL(sscanf(strstr(text_of("/proc/self/status"), kind) + 4, "%ld %ld %ld %ld", ids, ids + 1, ids + 2, ids + 3), 4);
  return ids[index];
}
// Another's id takes a capability, and has no meaning in a user namespace that lacks it.
#define REFUSED(...) CHECK(RAW(__VA_ARGS__) == -1 && (errno == EPERM || errno == EINVAL))

#define ID_CASES(letter, kind) \
  SYSCALL(get##letter##id) { GIVES(id(kind, 0)); } \
  SYSCALL(gete##letter##id) { GIVES(id(kind, 1)); } \
  SYSCALL(getres##letter##id) { \
    int ids[3]; \
    CALL(ids, ids + 1, ids + 2), CHECK(ids[0] == id(kind, 0) && ids[1] == id(kind, 1) && ids[2] == id(kind, 2)), ERROR(EFAULT, ids, ids, BAD); } \
  SYSCALL(set##letter##id) { CALL(id(kind, 0)), REFUSED(id(kind, 0) + 1), ERROR(EINVAL, -1); } \
  SYSCALL(setre##letter##id) { CALL(-1, id(kind, 0)), REFUSED(id(kind, 0) + 1, -1), REFUSED(-1, id(kind, 0) + 1); } \
  SYSCALL(setres##letter##id) { CALL(id(kind, 2), -1, id(kind, 0)), REFUSED(-1, -1, id(kind, 0) + 1); } \
  SYSCALL(setfs##letter##id) { long own = id(kind, 3); GIVES(own, own + 1), GIVES(own, -1), EQUAL(id(kind, 3), own); }
ID_CASES(u, "Uid:")
ID_CASES(g, "Gid:")

SYSCALL(getgroups) {
  int count = CALL(0, NULL), *groups = (int *)buffer;
  char *listed = strstr(text_of("/proc/self/status"), "Groups:") + 7;
  GIVES(count, PAGE, groups), ERROR(EINVAL, -1, groups);
  for (int i = 0; i < count; i++) EQUAL(groups[i], strtol(listed, &listed, 10));
  EQUAL(listed[strspn(listed, " \t")], '\n');
}
// Only the real root could do more than be refused.
SYSCALL(setgroups) { ERROR(EPERM, 0, NULL), enter_user_namespace(0), ERROR(EPERM, 0, NULL); }

static struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3};
static struct __user_cap_data_struct sets[2];
SYSCALL(capget) {
  CALL(&header, sets), CHECK(!(sets->effective & 1 << CAP_KILL)), enter_user_namespace(0), CALL(&header, sets), EQUAL(sets->effective, ~0u);
  ERROR(EFAULT, BAD, sets), header.pid = NO_PID, ERROR(ESRCH, &header, sets), header.pid = -1, ERROR(EINVAL, &header, sets);
  header.version = 0, ERROR(EINVAL, &header, sets), EQUAL(header.version, _LINUX_CAPABILITY_VERSION_3);
}
SYSCALL(capset) {
  enter_user_namespace(0), sets->permitted = 1 << CAP_SYS_CHROOT, CALL(&header, sets), FAILS(chroot("."), EPERM);
  sets->effective = sets->permitted, CALL(&header, sets), OK(chroot("."));
  sets->effective |= 1, ERROR(EPERM, &header, sets), sets->permitted |= 1, ERROR(EPERM, &header, sets), ERROR(EFAULT, &header, BAD);
}

static uint64_t reading = LANDLOCK_ACCESS_FS_READ_FILE;
static int ruleset(void) { return OK(syscall(SYS_landlock_create_ruleset, &reading, sizeof reading, 0)); }
SYSCALL(landlock_create_ruleset) {
  CHECK(CALL(NULL, 0L, LANDLOCK_CREATE_RULESET_VERSION) >= 1 && closes_on_exec(CALL(&reading, 8L, 0)));
  ERROR(EINVAL, &reading, 8L, BAD_FLAG), ERROR(ENOMSG, buffer, 8L, 0), ERROR(E2BIG, buffer, 2L * PAGE, 0), ERROR(EFAULT, BAD, 8L, 0);
}
SYSCALL(landlock_add_rule) {
  struct landlock_path_beneath_attr rule = {reading, plain(O_PATH)};
  int set = ruleset();
  ERROR(EBADF, CLOSED, 1, &rule, 0), ERROR(EBADFD, plain(O_RDONLY), 1, &rule, 0), ERROR(EINVAL, set, 1, &rule, BAD_FLAG), ERROR(EFAULT, set, 1, BAD, 0);
  CALL(set, 1, &rule, 0), OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)), OK(syscall(SYS_landlock_restrict_self, set, 0)), plain(O_RDONLY);
}
SYSCALL(landlock_restrict_self) {
  if (!prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0)) ERROR(EPERM, ruleset(), 0);
  OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)), ERROR(EBADF, CLOSED, 0), ERROR(EBADFD, plain(O_RDONLY), 0), ERROR(EINVAL, ruleset(), BAD_FLAG);
  CALL(ruleset(), 0), FAILS(open("plain", O_RDONLY), EACCES);
}
SYSCALL(lsm_list_modules) {
  uint32_t size = PAGE;
  long count = CALL(buffer, &size, 0);
  CHECK(size == count * 8 && memmem(buffer, size, &(uint64_t){100}, 8));
  ERROR(EINVAL, buffer, &size, 1), ERROR(EFAULT, BAD, &size, 0), size = 1, ERROR(E2BIG, buffer, &size, 0);
}
