// Makes arguments from shapes. A shape is terms with spaces between them, and any term may come out wild instead.
//
//   7  <7  3..7  |7   that number, one below it, one in the range, some of its bits
//   x,y               either
//   "text"            a pointer to it
//   [x 4:y]  [x]*     a pointer to fields, of eight bytes unless they say otherwise; to four such structures
//   a letter          see `letter`
#include <stdint.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
enum { PAGE = 4096, DESCRIPTORS = 28, FIRST_SOCKET = 18, ARENA_PAGES = 64, BUFFER_PAGES = 32 };
// Calls map and unmap the arena. The buffers hold what they read and write, and the first of them is shared.
static char *const arena = (char *)0x20000000, *const buffers = (char *)0x30000000;
static uint64_t stub, aio_context, ids[8];

struct dice {
    uint64_t state;
    size_t used;
    char structures[8192];
};

static uint64_t roll(struct dice *dice) {
    uint64_t mixed = dice->state += 0x9e3779b97f4a7c15;
    mixed = (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93;
    mixed = (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93;
    return mixed ^ mixed >> 32;
}
#define BELOW(limit) (roll(dice) % (limit))
#define ONE_IN(times) (BELOW(times) == 0)
#define ANY(array) ((array)[BELOW(COUNT(array))])

static uint64_t wild(struct dice *dice) {
    static const uint64_t edges[] = {0, 0, 1ul << 15, 1ul << 16, 1ul << 31, 1ul << 32, 1ul << 47, 1ul << 63, 1ul << 63, 1000000000};
    switch (BELOW(8)) {
    case 0: return roll(dice);
    case 1: return 1ul << BELOW(64);
    case 2: return ANY(edges) - PAGE * BELOW(3);
    case 3: return ONE_IN(2) ? stub + BELOW(0x90000) : (uint64_t)buffers + BUFFER_PAGES * PAGE - BELOW(32);
    case 4: return BELOW(70);
    default: return ANY(edges) + BELOW(4) - 2;
    }
}

static const char *path(struct dice *dice) {
    static const char *const places[] = {"", "", "", "/", "d/", "/host/", "/host/", "/host/d/", "/layer/", "/layer/apt/", "../", "a/"};
    static const char *const names[] = {"a", "a", "b", "c", "d", "d/", ".", "..", "", "passwd", "apt", "\xff\n"};
    static const char *const devices[] = {"/dev/null", "/dev/zero", "/dev/full", "/dev/urandom", "/dev/tty", "/dev/pts/ptmx", "/dev/pts/0",
        "/proc", "/proc/meminfo", "/proc/stat", "/proc/locks", "/proc/net/unix", "/proc/net/tcp", "/proc/net/udp6", "/proc/sysvipc/sem",
        "/proc/sysvipc/shm", "/proc/sys/kernel/hostname", "/proc/sys/kernel/sem", "/proc/sys/kernel/shmmax", "/proc/sys/kernel/msgmnb",
        "/proc/sys/kernel/ns_last_pid", "/proc/sys/net/core/somaxconn", "/proc/sys/net/ipv4/ip_local_port_range", "/sys/class/net/lo/mtu"};
    static const char *const processes[] = {"/proc/self/", "/proc/thread-self/", "/proc/2/", "/proc/3/", "/proc/4/task/4/"};
    static const char *const entries[] = {"", "maps", "smaps", "mem", "pagemap", "stat", "status", "statm", "cmdline", "environ", "auxv",
        "comm", "fd", "fd/5", "fd/9", "fd/12", "fdinfo/3", "fdinfo/4", "fdinfo/7", "cwd", "root", "mountinfo", "limits", "task", "uid_map",
        "setgroups", "oom_score_adj", "ns/mnt", "ns/user", "ns/pid", "ns/net", "ns/ipc", "map_files", "syscall", "io"};
    char *text = dice->structures + dice->used;
    if (dice->used > sizeof dice->structures - 512 || ONE_IN(10)) return ANY(devices);
    int in_proc = ONE_IN(6);
    char *end = stpcpy(stpcpy(text, in_proc ? ANY(processes) : ANY(places)), in_proc ? ANY(entries) : ANY(names));
    if (ONE_IN(60)) end = mempcpy(memset(end, 'x', 256) + 250 + BELOW(6), "", 1);
    dice->used += (end - text + 8) & ~7;
    return text;
}

static void on_signal(int signal) { (void)signal; }
void return_from_signal(void);
__asm__(".text\nreturn_from_signal: mov $15, %eax; syscall");

static uint64_t letter(struct dice *dice, char kind) {
    static const int signals[] = {0, SIGUSR1, SIGUSR2, SIGALRM, SIGCHLD, SIGCONT, SIGIO, SIGURG, SIGPIPE, 34, 35, 64};
    switch (kind) {
    case 'f': return BELOW(DESCRIPTORS);
    case 'S': return FIRST_SOCKET + BELOW(DESCRIPTORS - FIRST_SOCKET);
    case 'd': return ONE_IN(4) ? BELOW(DESCRIPTORS) : (uint64_t)AT_FDCWD;
    case 'p': return (uint64_t)path(dice);
    case 'a': return (uint64_t)arena + BELOW(ARENA_PAGES) * PAGE;
    case 'b': return ONE_IN(8) ? (uint64_t)arena + BELOW(ARENA_PAGES * PAGE) : (uint64_t)buffers + BELOW(BUFFER_PAGES * PAGE / 8) * 8;
    case 'F': return (uint64_t)buffers + BELOW(2) * PAGE + BELOW(3) * 4; // A futex.
    case 'l': return BELOW(9) * PAGE;
    case 'n': return BELOW(ONE_IN(8) ? 70000 : ONE_IN(3) ? 5000 : 130);
    case 'o': return ONE_IN(5) ? wild(dice) : ONE_IN(2) ? BELOW(5) * PAGE : BELOW(20000);
    case 'i': return BELOW(10);
    case 'P': return BELOW(14);
    case 's': return ANY(signals);
    case 'I': return ANY(ids);
    case 'c': return aio_context;
    case 'C': return aio_context = 0, (uint64_t)&aio_context;
    case 'H': return (uint64_t)on_signal;
    case 'R': return (uint64_t)return_from_signal;
    default: return wild(dice);
    }
}

// The next comma, space or bracket that is not inside what starts here.
static const char *end_of(const char *shape) {
    for (int depth = 0; *shape && (depth || !strchr(", ]", *shape)); shape++)
        if (*shape == '"') shape = strchr(shape + 1, '"');
        else depth += (*shape == '[') - (*shape == ']');
    return shape;
}

static uint64_t term(struct dice *dice, const char **shape);

static uint64_t structure(struct dice *dice, const char *shape) {
    char fields[512] = {0}, *end = fields;
    for (int copies = end_of(shape)[-1] == '*' ? 4 : 1; copies--;)
        for (const char *field = shape + 1; *field != ']';) {
            int size = field[1] == ':' ? (field += 2)[-2] - '0' : 8;
            uint64_t value = term(dice, &field);
            end = mempcpy(end, &value, size);
        }
    size_t size = (end - fields + 71) & ~7;
    if (dice->used + size > sizeof dice->structures) return 0;
    return (uint64_t)memcpy(dice->structures + (dice->used += size) - size, fields, size);
}

static uint64_t text(struct dice *dice, const char *shape) {
    size_t length = strchr(shape, '"') - shape;
    if (dice->used + 64 > sizeof dice->structures) return 0;
    char *copy = memset(dice->structures + (dice->used += 64) - 64, 0, 64);
    return (uint64_t)memcpy(copy, shape, length);
}

// Moves `shape` on to the next term.
static uint64_t term(struct dice *dice, const char **shape) {
    const char *chosen = *shape, *end = end_of(chosen);
    for (int seen = 2; *end == ','; seen++, end = end_of(end + 1))
        if (ONE_IN(seen)) chosen = end + 1;
    *shape = end + (*end == ' ');
    if (ONE_IN(20)) return wild(dice);
    if (*chosen == '[') return structure(dice, chosen);
    if (*chosen == '"') return text(dice, chosen + 1);
    if (*chosen == '<') return BELOW(strtoul(chosen + 1, 0, 0));
    if (*chosen == '|') return strtoul(chosen + 1, 0, 0) & roll(dice) & (ONE_IN(2) ? roll(dice) & roll(dice) : -1ul);
    if (*chosen >= 'A') return letter(dice, *chosen);
    char *rest;
    uint64_t number = strtoul(chosen, &rest, 0);
    return *rest == '.' ? number + BELOW(strtoul(rest + 2, 0, 0) - number) : number;
}
