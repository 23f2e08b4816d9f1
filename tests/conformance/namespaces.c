#include "check.h"
#include <net/if.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/utsname.h>

TEST(a_new_network_starts_with_its_loopback_down) {
  struct ifreq request = {.ifr_name = "lo"};
  enter_user_namespace(CLONE_NEWNET);
  int fd = OK(socket(AF_INET, SOCK_DGRAM, 0));
  OK(ioctl(fd, SIOCGIFFLAGS, &request));
  EQUAL(request.ifr_flags, IFF_LOOPBACK);
  request.ifr_flags |= IFF_UP;
  OK(ioctl(fd, SIOCSIFFLAGS, &request));
}

TEST(the_first_child_in_a_pid_namespace_is_its_init) {
  enter_user_namespace(CLONE_NEWPID);
  EQUAL(reap(CHILD(CHECK(getpid() == 1 && getppid() == 0), OK(kill(1, SIGTERM)), EQUAL(CHILD(), 2))), 0);
}

TEST(mounts_and_names_stay_in_their_namespace) {
  struct utsname names;
  OK(mkdir("point", 0755));
  int status = reap(CHILD(enter_user_namespace(CLONE_NEWNS | CLONE_NEWUTS), OK(sethostname("inner", 5)),
                          OK(mount("none", "point", "tmpfs", 0, 0)), file_with("point/file", "")));
  if (status) exit(WIFEXITED(status) ? WEXITSTATUS(status) : 1);
  FAILS(access("point/file", F_OK), ENOENT);
  CHECK(!uname(&names) && strcmp(names.nodename, "inner"));
}

static int set_limit(const char *path, const char *limit) { return write(OK(open(path, O_WRONLY)), limit, strlen(limit)); }

TEST(a_user_namespace_limits_the_namespaces_within_it) {
  enter_user_namespace(0);
  if (access("/proc/sys/user/max_uts_namespaces", W_OK)) SKIP("/proc/sys is read-only");
  CHECK(!strcmp(text_of("/proc/sys/user/max_uts_namespaces"), "2147483647\n"));
  FAILS(set_limit("/proc/sys/user/max_uts_namespaces", "-1"), EINVAL);
  OK(set_limit("/proc/sys/user/max_uts_namespaces", "1")), OK(set_limit("/proc/sys/user/max_user_namespaces", "1"));
  OK(unshare(CLONE_NEWUTS));
  FAILS(unshare(CLONE_NEWUTS), ENOSPC);
  OK(unshare(CLONE_NEWIPC));
  enter_user_namespace(0);
  OK(set_limit("/proc/sys/user/max_user_namespaces", "100"));
  FAILS(unshare(CLONE_NEWUSER), ENOSPC);
  FAILS(unshare(CLONE_NEWUTS), ENOSPC);
}
