// Usage: exhaust RESOURCE. Takes one more of it until that fails, and prints the error and how many it got.
#include "headers.h"
#include <poll.h>
#include <sys/prctl.h>
#include <sys/xattr.h>

enum { PAGE = 4096 };
static char block[64 << 10];
static long taken;
static int shared = -1;

static int rest(void *unused) {
    for (;;) pause();
    return 0;
}

// What is taken in a child is reported as its status, and kept until this process ends.
static int in_child(int (*take)(void), long times) {
    int ends[2], error = 0;
    if (pipe(ends)) return -1;
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        while (times-- && !error) error = take() < 0 ? errno : 0;
        write(ends[1], &error, sizeof error), rest(0);
    }
    if (child < 0) return -1;
    close(ends[1]), CHECK(read(ends[0], &error, sizeof error) == sizeof error), close(ends[0]);
    return (errno = error) ? -1 : 0;
}

static const char *name(void) {
    static char text[32];
    sprintf(text, "%ld", taken);
    return text;
}

static int processes(void) { return in_child(0, 0); }
static int threads(void) {
    static char stacks[4000][PAGE] __attribute__((aligned(16)));
    CHECK(taken < 3999);
    return clone(rest, stacks[taken + 1], CLONE_VM | CLONE_SIGHAND | CLONE_THREAD | CLONE_FILES, 0);
}
static int zombies(void) {
    pid_t child = fork();
    if (child == 0) _exit(0);
    return child < 0 ? -1 : waitid(P_PID, child, &(siginfo_t){0}, WEXITED | WNOWAIT);
}
static int descriptors(void) {
    if (!taken) CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){1000, 1000}) == 0);
    return dup(0);
}
static int descriptor_tables(void) { return taken ? processes() : dup2(0, 200000); }
static int open_files(void) { return open("/dev/null", O_RDONLY); }
static int host_files(void) { return creat(name(), 0600); }
static int mappings(void) {
    static char *next = (char *)0x10000000;
    return mmap(next += 2 * PAGE, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED ? -1 : 0;
}
static int forked_mappings(void) { return taken < 5000 ? mappings() : processes(); }
static int shared_mappings(void) { return mmap(0, PAGE, PROT_NONE, MAP_SHARED | MAP_ANONYMOUS, -1, 0) == MAP_FAILED ? -1 : 0; }
static int pipes(void) { return pipe((int[2]){0}); }
static int pipe_data(void) {
    int ends[2];
    return pipe(ends) ?: write(ends[1], block, sizeof block);
}
static int sockets(void) { return socket(AF_UNIX, SOCK_STREAM, 0); }
static int socket_data(void) {
    int ends[2];
    return socketpair(AF_UNIX, SOCK_STREAM, 0, ends) ?: write(ends[1], block, sizeof block);
}
static int long_polls(void) {
    size_t count = 1000ul << taken;
    struct pollfd *list = mmap(0, count * sizeof *list, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return poll(list, count, 0);
}
static int epolls(void) { return epoll_create1(0); }
static int watchers(void) { return inotify_init(); }
static int watches(void) {
    if (!taken) {
        for (; taken < 1000; taken++) CHECK(mkdir(name(), 0700) == 0);
    }
    char path[8];
    sprintf(path, "%ld", taken % 1000);
    if (taken % 1000 == 0 && (shared = inotify_init()) < 0) return -1;
    return inotify_add_watch(shared, path, IN_CREATE);
}
static int timers(void) { return syscall(SYS_timer_create, CLOCK_MONOTONIC, 0, &(int){0}); }
static int timers_of_many(void) { return in_child(timers, 10000); }
static int timer_files(void) {
    int timer = timerfd_create(CLOCK_MONOTONIC, 0);
    return timer < 0 ? -1 : timerfd_settime(timer, 0, &(struct itimerspec){{0}, {9999}}, 0);
}
static int signals(void) {
    if (!taken) syscall(SYS_rt_sigprocmask, SIG_BLOCK, &(long){-1}, 0, 8);
    return sigqueue(getpid(), SIGRTMIN, (union sigval){0});
}
static int locks(void) {
    if (taken % 8 == 0 && (shared = memfd_create("", 0)) < 0) return -1;
    return fcntl(shared, F_SETLK, &(struct flock){F_WRLCK, SEEK_SET, 2 * taken, 1});
}
static int terminals(void) { return open("/dev/ptmx", O_RDWR | O_NOCTTY); }
static int namespaces(void) { return unshare(taken ? CLONE_NEWNET : CLONE_NEWUSER) ?: open("/proc/self/ns/net", O_RDONLY); }
static int data(void) { return write(taken ? shared : (shared = creat("data", 0600)), block, sizeof block); }
static int files(void) { return mknod(name(), S_IFREG | 0600, 0); }
static int depth(void) { return mkdir("d", 0700) ?: chdir("d"); }
static int path_length(void) {
    char longest[256] = {0};
    memset(longest, 'd', 255);
    return mkdir(longest, 0700) ?: chdir(longest);
}
static int attributes(void) { return files() ?: setxattr(name(), "user.a", block, 4000, 0); }

#define RESOURCE(take) {#take, take}
static const struct {
    const char *name;
    int (*take)(void);
} resources[] = {
    RESOURCE(processes), RESOURCE(threads), RESOURCE(descriptors), RESOURCE(descriptor_tables), RESOURCE(open_files),
    RESOURCE(host_files), RESOURCE(mappings), RESOURCE(forked_mappings), RESOURCE(shared_mappings), RESOURCE(pipes),
    RESOURCE(pipe_data), RESOURCE(sockets), RESOURCE(socket_data), RESOURCE(epolls), RESOURCE(watchers), RESOURCE(watches),
    RESOURCE(timers), RESOURCE(timers_of_many), RESOURCE(timer_files), RESOURCE(signals), RESOURCE(locks), RESOURCE(terminals),
    RESOURCE(namespaces), RESOURCE(data), RESOURCE(files), RESOURCE(depth), RESOURCE(attributes),
    RESOURCE(zombies), RESOURCE(long_polls), RESOURCE(path_length),
};

// Each process forks, and spins, for ever.
static void bomb(void) {
    for (pid_t first = getpid(), is_said = 0;;)
        if (fork() < 0 && getpid() == first && !is_said++) dprintf(1, "full\n");
}

// Each child earns a warning, by a call from the stub that was not injected.
static void provoke_warnings(void) {
    const char *code = (char *)getauxval(AT_SYSINFO_EHDR) + PAGE;
    const char *site = memmem((char *)memmem(code, PAGE, "\x0f\x05\xf4", 3) + 3, PAGE / 2, "\x0f\x05", 2);
    for (int times = 0; times < 120; times++, wait(0))
        if (!fork()) __asm__ volatile("jmp *%0" ::"r"(site), "a"(SYS_munmap), "D"(0x10000), "S"(PAGE));
}

int main(int count, char **arguments) {
    refuse_to_run_on_a_host();
    CHECK(count == 2);
    if (!strcmp(arguments[1], "bomb")) bomb();
    if (!strcmp(arguments[1], "warnings")) return provoke_warnings(), 0;
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){1 << 20, 1 << 20}) == 0);
    size_t index = 0;
    while (strcmp(resources[index].name, arguments[1])) CHECK(++index < sizeof resources / sizeof *resources);
    while (resources[index].take() >= 0) taken++;
    dprintf(1, "%s after %ld\n", strerrorname_np(errno), taken);
}
