// What the guests of these tests share.
#include "check.h"
#include <fcntl.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <time.h>
#include <ucontext.h>

static void refuse_to_run_on_a_host(void) {
    struct utsname names;
    CHECK(uname(&names) == 0 && strstr(names.release, "cloison"));
}

// Lets the test look at the sandbox from outside.
static void pause_at(const char *stage) {
    char byte;
    CHECK(dprintf(1, "%s\n", stage) > 0 && read(0, &byte, 1) == 1);
}
