// One round: a few processes of a few threads make wild calls, in namespaces and a root of their own.
enum { PROCESSES = 2, TALLIES = 64 };
// Far from every pointer that a shape makes, and shared with the driver.
static struct tally {
    _Alignas(64) volatile uint32_t made;
    volatile uint32_t succeeded;
} *const tallies = (struct tally *)0x5a5a5a5a000;

static struct tally total(void) {
    struct tally sum = {0};
    for (int index = 0; index < TALLIES; index++) sum.made += tallies[index].made, sum.succeeded += tallies[index].succeeded;
    return sum;
}

static long raw(long number, const uint64_t *arguments) {
    register long r10 __asm__("r10") = arguments[3], r8 __asm__("r8") = arguments[4], r9 __asm__("r9") = arguments[5];
    // A clone's child may have no stack, so it exits at once.
    __asm__ volatile("syscall; test %%rax, %%rax; jnz 1f; test %%ebx, %%ebx; jz 1f; mov $60, %%eax; syscall; hlt; 1:"
                     : "+a"(number)
                     : "b"(number == SYS_clone || number == SYS_clone3 || number == SYS_vfork), "D"(arguments[0]),
                       "S"(arguments[1]), "d"(arguments[2]), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
}

static void make_calls(struct dice *dice, long count) {
    struct tally *tally = &tallies[BELOW(TALLIES)];
    while (count--) {
        struct call call = ONE_IN(400) ? ANY(rare_calls) : ANY(calls);
        if (ONE_IN(40)) call = (struct call){BELOW(470), 0, "f,p,b,i,w f,p,b,i,w b,i,w b,i,w i,w i,w"};
        // These would make the host write out all of its disks.
        if (call.number == SYS_sync || call.number == SYS_syncfs) continue;
        uint64_t arguments[6];
        dice->used = 0;
        for (int index = 0; index < 6; index++) arguments[index] = *call.shape ? term(dice, &call.shape) : wild(dice);
        tally->made++;
        // The C library's site gets patched.
        int is_plain = call.number != SYS_clone && call.number != SYS_clone3 && call.number != SYS_vfork && !ONE_IN(4);
        long result = is_plain ? syscall(call.number, arguments[0], arguments[1], arguments[2], arguments[3], arguments[4], arguments[5])
                               : raw(call.number, arguments);
        if (result < 0) continue;
        tally->succeeded++;
        if (call.number == SYS_fork && result == 0) dice->state ^= roll(dice), count = BELOW(100);
        if (call.number == SYS_rt_sigprocmask && !ONE_IN(8)) syscall(SYS_rt_sigprocmask, SIG_SETMASK, &(long){0}, 0, 8);
        if (call.result == 'I') ANY(ids) = result;
        if (call.result == 'f' && result >= DESCRIPTORS) {
            dup2(result, letter(dice, call.number == SYS_socket || call.number == SYS_accept4 ? 'S' : 'f'));
            close(result);
        }
    }
}

// A timer of its own gets each thread out of calls that block.
static int run_thread(void *seed) {
    struct dice dice = {(uint64_t)seed};
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGVTALRM, ._sigev_un._tid = gettid()};
    int timer;
    syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &timer);
    syscall(SYS_timer_settime, timer, 0, &(struct itimerspec){{0, 5000000}, {0, 5000000}}, 0);
    make_calls(&dice, 4000);
    _exit(0);
}

// One of every kind, on the descriptors below `DESCRIPTORS`.
static void open_objects(void) {
    int pair[2];
    struct sockaddr_in address = {AF_INET, 256, {htonl(INADDR_LOOPBACK)}};
    open("/", O_RDONLY), open("/dev/pts/ptmx", O_RDWR | O_NONBLOCK | O_NOCTTY), unlockpt(1);
    ioctl(1, TIOCGPTPEER, O_RDWR | O_NONBLOCK | O_NOCTTY);
    epoll_create1(0), timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK), pipe2(pair, O_NONBLOCK), inotify_init1(IN_NONBLOCK);
    eventfd(0, EFD_NONBLOCK), memfd_create("", MFD_ALLOW_SEALING), syscall(SYS_pidfd_open, getpid(), 0);
    static const char *const files[] = {"a", "b", "/host/a", "/host/b", "/layer/passwd", "/proc/self/mem"};
    for (size_t index = 0; index < COUNT(files); index++) open(files[index], O_RDWR | O_CREAT | O_NONBLOCK, 0777);
    syscall(SYS_mq_open, "a", O_RDWR | O_CREAT | O_NONBLOCK, 0777, 0);
    socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair), socketpair(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0, pair);
    int listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    bind(listener, (void *)&address, sizeof address), listen(listener, 4);
    connect(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), (void *)&address, sizeof address);
    accept4(listener, 0, 0, SOCK_NONBLOCK);
    bind(socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK, 0), (void *)&address, sizeof address);
    socket(AF_INET6, SOCK_DGRAM | SOCK_NONBLOCK, 0), socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK, 0);
}

static void run_process(struct dice *dice) {
    static char stacks[THREADS][16 * PAGE] __attribute__((aligned(16)));
    open_objects();
    for (int page = 0; page < BUFFER_PAGES; page += 2)
        for (int word = 8; word < PAGE / 8; word++) ((uint64_t *)(buffers + page * PAGE))[word] = ONE_IN(2) ? BELOW(4) : wild(dice);
    int flags = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD | CLONE_SYSVSEM;
    unsigned vice = roll(dice);
    // Some of the Sentry's short cuts are for processes of one thread.
    if (ONE_IN(4)) {
        for (int times = BELOW(3); has_slots && times--;) scribble(dice, (char *)stub + SLOTS + CONTROL + BELOW(HEAD_SIZE));
        run_thread((void *)roll(dice));
    }
    for (int index = 0; index < THREADS; index++) clone(run_thread, stacks[index] + sizeof *stacks, flags, (void *)roll(dice));
    // Mischief is often fatal, so the threads get a start.
    for (uint32_t goal = total().made + BELOW(3000), waits = 0; total().made < goal && waits < 100; waits++) usleep(5000);
    for (int times = 0; times < 100; times++) {
        usleep(3000);
        make_mischief(dice, vice);
    }
    _exit(0);
}

static void put(const char *path, const char *format, int id) {
    int file = open(path, O_WRONLY);
    CHECK(dprintf(file, format, id) > 0 && close(file) == 0);
}

static void show(const char *source, const char *target, mode_t kind) {
    CHECK((kind == S_IFDIR ? mkdir(target, 0777) : mknod(target, kind, 0)) == 0 && mount(source, target, 0, MS_BIND | MS_REC, 0) == 0);
}

static void limit(int resource, rlim_t value) { CHECK(setrlimit(resource, &(struct rlimit){value, value}) == 0); }

static void furnish(struct dice *dice, uid_t user, gid_t group) {
    put("/proc/self/setgroups", "deny", 0), put("/proc/self/uid_map", "0 %d 1", user), put("/proc/self/gid_map", "0 %d 1", group);
    CHECK(setsid() > 0 && mount("", "root", "tmpfs", 0, "size=16m") == 0 && chdir("root") == 0);
    CHECK(mkdir("proc", 0777) == 0 && mount("", "proc", "proc", 0, 0) == 0 && mkdir("d", 0777) == 0 && mkdir("dev", 0777) == 0);
    CHECK(mkdir("dev/pts", 0777) == 0 && mount("", "dev/pts", "devpts", 0, "ptmxmode=666") == 0);
    static const char *const devices[] = {"/dev/null", "/dev/zero", "/dev/full", "/dev/urandom", "/dev/tty"};
    for (size_t index = 0; index < COUNT(devices); index++) show(devices[index], devices[index] + 1, S_IFREG);
    show("/sys", "sys", S_IFDIR), show("../copy", "guest", S_IFREG);
    // What outlasts the round must stay small.
    if (ONE_IN(2)) show("../decoy", "host", S_IFDIR), show("/etc", "layer", S_IFDIR), limit(RLIMIT_FSIZE, 1 << 20);
    else CHECK(mkdir("host", 0777) == 0 && mkdir("layer", 0777) == 0);
    CHECK(syscall(SYS_pivot_root, ".", ".") == 0 && umount2(".", MNT_DETACH) == 0 && chdir("/") == 0);
    if (!ONE_IN(8)) limit(RLIMIT_AS, 256 << 20);
    CHECK(ioctl(socket(AF_INET, SOCK_DGRAM, 0), SIOCSIFFLAGS, &(struct ifreq){.ifr_name = "lo", .ifr_flags = IFF_UP}) == 0);
    int access = PROT_READ | PROT_WRITE, flags = MAP_ANONYMOUS | MAP_FIXED;
    CHECK(mmap(arena, ARENA_PAGES * PAGE, access, flags | MAP_PRIVATE, -1, 0) == arena);
    CHECK(mmap(buffers, BUFFER_PAGES * PAGE, access, flags | MAP_PRIVATE, -1, 0) == buffers);
    CHECK(mmap(buffers, PAGE, access, flags | MAP_SHARED, -1, 0) == buffers);
    for (int signal = 1; signal <= 64; signal++)
        if (signal != SIGSEGV && signal != SIGBUS && signal != SIGILL && signal != SIGFPE && signal != SIGSYS && signal != SIGTRAP)
            sigaction(signal, &(struct sigaction){.sa_handler = on_signal}, 0);
}

// As the init of the round's PID namespace. The driver ends it.
static void run_round(struct dice *dice, uid_t user, gid_t group) {
    furnish(dice, user, group);
    close_range(0, ~0u, 0);
    for (int started = 0;; started++) {
        if (started >= PROCESSES) wait(0);
        struct dice own = {roll(dice)};
        if (fork() == 0) run_process(&own);
    }
}
