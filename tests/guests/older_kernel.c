// older_kernel NAME... -- COMMAND...: runs a command on a host that lacks the named features.
#include "check.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stddef.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

// A call has the feature if an argument, under the mask, has the value.
static const struct feature {
  const char *name;
  unsigned number, argument, mask, value, error;
} features[] = {
    {"killable-wait", SYS_seccomp, 1, 1 << 5, 1 << 5, EINVAL},      // 5.19
    {"memfd-noexec", SYS_memfd_create, 1, 8, 8, EINVAL},            // 6.3
    {"memfd-exec", SYS_memfd_create, 1, 16, 16, EINVAL},            // 6.3
    {"sync-wake-up", SYS_ioctl, 1, ~0u, 0x40082104, EINVAL},        // 6.6
    {"landlock", SYS_landlock_create_ruleset, .error = EOPNOTSUPP},  // Not enabled at boot
    {"inotify", SYS_inotify_init1, .error = EMFILE},
    {"watches", SYS_inotify_add_watch, .error = ENOSPC},
    {"unshare", SYS_unshare, .error = EPERM},
    {"pivot_root", SYS_pivot_root, .error = EPERM},
    {"mount_setattr", SYS_mount_setattr, .error = ENOSYS},
    {"capset", SYS_capset, .error = EPERM},
    {"restrict_self", SYS_landlock_restrict_self, .error = EPERM},
    {"seccomp", SYS_seccomp, .error = ENOSYS},
    {"close_range", SYS_close_range, .error = ENOSYS},
};

static int install(const struct feature *it, unsigned action, unsigned flags) {
  struct sock_filter code[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ, it->number, 0, 4),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args) + 8 * it->argument),
      BPF_STMT(BPF_ALU | BPF_AND, it->mask),
      BPF_JUMP(BPF_JMP | BPF_JEQ, it->value, 0, 1),
      BPF_STMT(BPF_RET, action),
      BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
  };
  int result = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &(struct sock_fprog){7, code});
  CHECK(result >= 0);
  return result;
}

// No errno can say which version of Landlock there is, so a listener does.
static void claim_landlock(int version) {
  struct feature question = {"", SYS_landlock_create_ruleset, 2, 1, 1};
  int listener = install(&question, SECCOMP_RET_USER_NOTIF, SECCOMP_FILTER_FLAG_NEW_LISTENER);
  if (fork()) return CHECK(syscall(SYS_landlock_create_ruleset, 0, 0, 1) == version);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (;;) {
    struct seccomp_notif call = {0};
    if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call) == 0)
      ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &(struct seccomp_notif_resp){call.id, version});
  }
}

int main(int count, char **words) {
  CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
  while (strcmp(*++words, "--")) {
    int version;
    if (sscanf(*words, "landlock-%d", &version) == 1) {
      claim_landlock(version);
      continue;
    }
    const struct feature *it = features;
    while (strcmp(it->name, *words)) CHECK(++it < features + sizeof features / sizeof *features);
    install(it, SECCOMP_RET_ERRNO | it->error, 0);
    FAILS(syscall(it->number, -1, it->value, 0), it->error);
  }
  CHECK(execv(words[1], words + 1) == 0);
}
