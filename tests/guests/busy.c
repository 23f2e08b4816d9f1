// Keeps every kind of wait busy until standard input ends, and fails on any EINTR, short count or wrong value.
//
// It answers each byte of input: 'y' once every workload has finished a few rounds, and 'n' before.
#include "check.h"
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <netinet/in.h>
#include <sys/epoll.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/sem.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <sys/wait.h>

enum { SIZE = 600000, TIMEOUT_MS = 150, ENOUGH_ROUNDS = 2 };
static const struct timespec TIMEOUT = {0, TIMEOUT_MS * 1000000};

// In the file "progress", where the test can see that nothing runs.
static volatile struct { long beats, is_over, rounds[32]; } *shared;
// Reading it blocks until the input has ended.
static int release[2];
static char pattern[SIZE], received[SIZE];

#define CHILD(...) ({ pid_t child = fork(); CHECK(child >= 0); if (!child) { __VA_ARGS__; _exit(0); } child; })

static int status_of(pid_t child, int flags) {
    int status;
    CHECK(waitpid(child, &status, flags | __WALL) == child);
    return status;
}

static void join(pid_t child) { CHECK(status_of(child, 0) == 0); }

static void await_release(void) { CHECK(read(release[0], &(char){0}, 1) == 0); }

static long milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

// Linux rounds some timeouts to ticks.
#define TIMES_OUT(condition) ({ long start = milliseconds(); CHECK(condition); CHECK(milliseconds() - start >= TIMEOUT_MS - 10); })

static void read_slowly(int fd, size_t size) {
    for (size_t done = 0; done < size; usleep(2000)) {
        ssize_t count = read(fd, received + done, size - done < 50000 ? size - done : 50000);
        CHECK(count > 0);
        done += count;
    }
    CHECK(!memcmp(received, pattern, size));
}

static void compute(void) {
    double sum = 0;
    for (int term = 1; term <= 300000; term++) sum += term * 0.5, shared->beats++;
    CHECK(sum == 300000.0 * 300001 / 4);
    usleep(3000);
}

static pthread_mutex_t mutex;
static pthread_cond_t turn_changed = PTHREAD_COND_INITIALIZER;
static long turn;

static void *take_turns(void *own) {
    for (int round = 0; round < 5; round++) {
        CHECK(pthread_mutex_lock(&mutex) == 0);
        while (turn % 3 != (long)own) CHECK(pthread_cond_wait(&turn_changed, &mutex) == 0);
        usleep(1000), turn++;
        CHECK(pthread_cond_broadcast(&turn_changed) == 0 && pthread_mutex_unlock(&mutex) == 0);
    }
    return 0;
}

static void threads(void) {
    static int inherits;
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setprotocol(&attributes, inherits++ % 2 ? PTHREAD_PRIO_INHERIT : PTHREAD_PRIO_NONE);
    pthread_mutex_init(&mutex, &attributes);
    pthread_t all[3];
    turn = 0;
    for (long index = 0; index < 3; index++) CHECK(pthread_create(&all[index], 0, take_turns, (void *)index) == 0);
    for (int index = 0; index < 3; index++) CHECK(pthread_join(all[index], 0) == 0);
    CHECK(turn == 15);
}

static void execute(void) { execl("/proc/self/exe", "busy", "exit", (char *)0), _exit(98); }

static void vfork_until(void (*wait)(void)) {
    volatile int has_run = 0;
    pid_t child = vfork();
    if (!child) wait(), has_run = 1, execute();
    CHECK(has_run);
    join(child);
}

static void nap(void) { CHECK(usleep(20000) == 0); }
static void vfork_and_exec(void) { vfork_until(nap); }
static void *pause_forever(void *unused) { for (;;) pause(); }
static void *nap_and_execute(void *unused) { return nap(), execute(), (void *)0; }

static void exec_from_a_thread(void) {
    pthread_t thread;
    join(CHILD(pthread_create(&thread, 0, pause_forever, 0); pthread_create(&thread, 0, nap_and_execute, 0); pause_forever(0)));
}

// A call that is unwound must not show its tracer a second entry.
static void traced(void) {
    pid_t child = CHILD(ptrace(PTRACE_TRACEME, 0, 0, 0); kill(getpid(), SIGSTOP); nap(); execute());
    CHECK(WIFSTOPPED(status_of(child, 0)));
    CHECK(ptrace(PTRACE_SETOPTIONS, child, 0, PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACEEXEC | PTRACE_O_TRACEEXIT) == 0);
    // The sleep's entry and exit, and the entry of execve.
    for (int stop = 0; stop < 3; stop++) {
        CHECK(ptrace(PTRACE_SYSCALL, child, 0, 0) == 0 && status_of(child, 0) >> 8 == (SIGTRAP | 0x80));
        usleep(2000);
    }
    CHECK(ptrace(PTRACE_SYSCALL, child, 0, 0) == 0 && status_of(child, 0) >> 16 == PTRACE_EVENT_EXEC);
    CHECK(ptrace(PTRACE_CONT, child, 0, 0) == 0 && status_of(child, 0) >> 16 == PTRACE_EVENT_EXIT);
    CHECK(ptrace(PTRACE_CONT, child, 0, 0) == 0);
    join(child);
}

static void pipes(void) {
    int ends[2];
    CHECK(pipe(ends) == 0);
    pid_t writer = CHILD(CHECK(write(ends[1], pattern, SIZE) == SIZE));
    close(ends[1]), read_slowly(ends[0], SIZE), join(writer);
    CHECK(read(ends[0], received, 1) == 0 && close(ends[0]) == 0);
}

static void connect_tcp(int ends[2]) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int listener = socket(AF_INET, SOCK_STREAM, 0), small = 20000;
    setsockopt(listener, SOL_SOCKET, SO_RCVBUF, &small, sizeof small);
    CHECK(bind(listener, (void *)&address, sizeof address) == 0 && listen(listener, 1) == 0);
    getsockname(listener, (void *)&address, &(socklen_t){sizeof address});
    setsockopt(ends[1] = socket(AF_INET, SOCK_STREAM, 0), SOL_SOCKET, SO_SNDBUF, &small, sizeof small);
    CHECK(connect(ends[1], (void *)&address, sizeof address) == 0);
    CHECK((ends[0] = accept(listener, 0, 0)) >= 0 && close(listener) == 0);
}

static void streams(void) {
    static int is_tcp;
    int ends[2], file = memfd_create("", 0);
    if (is_tcp ^= 1) connect_tcp(ends); else CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    CHECK(write(file, pattern, SIZE) == SIZE);
    pid_t writer = CHILD(
        CHECK(send(ends[1], pattern, SIZE, 0) == SIZE);
        CHECK(sendfile(ends[1], file, &(off_t){0}, SIZE) == SIZE);
        for (int part = 0; part < 6; part++) nap(), CHECK(write(ends[1], pattern + part * 100, 100) == 100));
    close(ends[1]), close(file), read_slowly(ends[0], SIZE), read_slowly(ends[0], SIZE);
    memset(received, 0, 600);
    CHECK(recv(ends[0], received, 600, MSG_WAITALL) == 600 && !memcmp(received, pattern, 600));
    join(writer);
    CHECK(read(ends[0], received, 1) == 0 && close(ends[0]) == 0);
}

static void batches(void) {
    int ends[2];
    char bytes[5] = {0};
    struct iovec parts[5];
    struct mmsghdr batch[5];
    for (int index = 0; index < 5; index++) {
        parts[index] = (struct iovec){bytes + index, 1};
        batch[index] = (struct mmsghdr){.msg_hdr = {.msg_iov = parts + index, .msg_iovlen = 1}};
    }
    CHECK(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends) == 0);
    pid_t writer = CHILD(for (int index = 0; index < 5; index++) nap(), CHECK(write(ends[1], &"abcde"[index], 1) == 1));
    CHECK(recvmmsg(ends[0], batch, 5, 0, 0) == 5 && !memcmp(bytes, "abcde", 5));
    join(writer), close(ends[0]), close(ends[1]);
}

static void aio(void) {
    aio_context_t context = 0;
    int ends[2][2];
    struct iocb requests[2];
    struct io_event events[2] = {0};
    CHECK(syscall(SYS_io_setup, 2, &context) == 0);
    for (int index = 0; index < 2; index++) {
        CHECK(pipe(ends[index]) == 0);
        requests[index] = (struct iocb){.aio_data = index + 1, .aio_lio_opcode = IOCB_CMD_POLL, .aio_fildes = ends[index][0], .aio_buf = POLLIN};
        CHECK(syscall(SYS_io_submit, context, 1, &(struct iocb *){requests + index}) == 1);
    }
    pid_t writer = CHILD(for (int index = 0; index < 2; index++) nap(), nap(), CHECK(write(ends[index][1], "", 1) == 1));
    CHECK(syscall(SYS_io_getevents, context, 2, 2, events, 0) == 2 && events[0].data + events[1].data == 3);
    join(writer);
    CHECK(syscall(SYS_io_destroy, context) == 0);
    for (int index = 0; index < 4; index++) close(ends[index / 2][index % 2]);
}

// Freezes come more often than these end, so one that lost its deadline would never end.
static void timeouts(void) {
    int ends[2], epoll = epoll_create1(0), set = semget(IPC_PRIVATE, 1, 0600);
    sigset_t signals;
    sigemptyset(&signals), sigaddset(&signals, SIGUSR2);
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, TIMEOUT_MS * 1000}, sizeof(struct timeval));
    TIMES_OUT(nanosleep(&TIMEOUT, 0) == 0);
    TIMES_OUT(epoll_wait(epoll, &(struct epoll_event){0}, 1, TIMEOUT_MS) == 0);
    TIMES_OUT(poll(0, 0, TIMEOUT_MS) == 0);
    TIMES_OUT(ppoll(0, 0, &TIMEOUT, &signals) == 0);
    TIMES_OUT(sigtimedwait(&signals, 0, &TIMEOUT) == -1 && errno == EAGAIN);
    TIMES_OUT(read(ends[0], received, 1) == -1 && errno == EAGAIN);
    TIMES_OUT(recv(ends[0], received, 1, 0) == -1 && errno == EAGAIN);
    TIMES_OUT(semtimedop(set, &(struct sembuf){0, -1, 0}, 1, &TIMEOUT) == -1 && errno == EAGAIN);
    close(epoll), close(ends[0]), close(ends[1]), semctl(set, 0, IPC_RMID);
}

static volatile int alarms;
static void count_alarm(int unused) { alarms++; }

static void timers(void) {
    sigset_t alarm, none;
    sigemptyset(&none), sigemptyset(&alarm), sigaddset(&alarm, SIGALRM), sigprocmask(SIG_BLOCK, &alarm, 0);
    signal(SIGALRM, count_alarm);
    int before = alarms, timer = timerfd_create(CLOCK_MONOTONIC, 0);
    long expiries;
    ualarm(20000, 0);
    CHECK(sigsuspend(&none) == -1 && errno == EINTR && alarms == before + 1);
    CHECK(timerfd_settime(timer, 0, &(struct itimerspec){.it_value = {0, 20000000}}, 0) == 0);
    CHECK(read(timer, &expiries, 8) == 8 && expiries == 1 && close(timer) == 0);
}

// Each of the rest waits through every freeze.

static void held_vfork(void) { vfork_until(await_release); }

static void held_group_stop(void) {
    pid_t child = CHILD(raise(SIGSTOP));
    CHECK(WIFSTOPPED(status_of(child, WUNTRACED)));
    await_release();
    CHECK(waitpid(child, 0, WNOHANG | WUNTRACED | WCONTINUED) == 0 && kill(child, SIGCONT) == 0);
    join(child);
}

static int told[2];
static void *tell_id(void *unused) { return CHECK(write(told[1], &(pid_t){gettid()}, sizeof(pid_t)) > 0), pause_forever(0); }

// execve waits for a thread whose tracer holds it in its exit.
static void held_exec(void) {
    int go[2];
    pid_t tracee;
    pthread_t thread;
    CHECK(pipe(told) == 0 && pipe(go) == 0);
    pid_t child = CHILD(pthread_create(&thread, 0, tell_id, 0); CHECK(read(go[0], received, 1) == 1); execute());
    CHECK(read(told[0], &tracee, sizeof tracee) > 0 && ptrace(PTRACE_SEIZE, tracee, 0, PTRACE_O_TRACEEXIT) == 0);
    CHECK(write(go[1], "", 1) == 1 && status_of(tracee, 0) >> 16 == PTRACE_EVENT_EXIT);
    await_release();
    CHECK(waitpid(child, 0, WNOHANG) == 0 && ptrace(PTRACE_CONT, tracee, 0, 0) == 0);
    status_of(tracee, 0), join(child);
}

// A writer that does not wait must always find the reader that does.
static void held_fifo(void) {
    unlink("fifo");
    CHECK(mkfifo("fifo", 0600) == 0);
    pid_t reader = CHILD(CHECK(read(open("fifo", O_RDONLY), received, 9) == 1));
    await_release();
    int fd;
    while ((fd = open("fifo", O_WRONLY | O_NONBLOCK)) < 0) CHECK(errno == ENXIO), nap();
    CHECK(write(fd, "", 1) == 1);
    join(reader);
}

static void held_lock(void) {
    int fd = open("progress", O_RDONLY);
    CHECK(flock(fd, LOCK_EX) == 0);
    pid_t waiter = CHILD(close(fd); CHECK(flock(open("progress", O_RDONLY), LOCK_EX) == 0 && shared->is_over));
    await_release(), close(fd), join(waiter);
}

static void (*const REPEATED[])(void) = {compute, threads, vfork_and_exec, exec_from_a_thread, traced, pipes, streams, batches, aio, timeouts, timers};
static void (*const HELD[])(void) = {held_vfork, held_group_stop, held_exec, held_fifo, held_lock};
enum { REPEATED_COUNT = sizeof REPEATED / sizeof *REPEATED, HELD_COUNT = sizeof HELD / sizeof *HELD };

int main(int count, char **arguments) {
    if (count > 1) return 0;
    int fd = open("progress", O_RDWR | O_CREAT | O_TRUNC, 0600);
    CHECK(ftruncate(fd, sizeof *shared) == 0 && pipe(release) == 0);
    shared = mmap(0, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    for (int index = 0; index < SIZE; index++) pattern[index] = index % 251;
    for (int index = 0; index < REPEATED_COUNT; index++)
        CHILD(close(release[1]); while (!shared->is_over) REPEATED[index](), shared->rounds[index]++);
    for (int index = 0; index < HELD_COUNT; index++) CHILD(close(release[1]); HELD[index]());
    while (read(0, received, 1) == 1) {
        int is_enough = 1;
        for (int index = 0; index < REPEATED_COUNT; index++) is_enough &= shared->rounds[index] >= ENOUGH_ROUNDS;
        CHECK(waitpid(-1, 0, WNOHANG) == 0 && write(1, is_enough ? "y" : "n", 1) == 1);
    }
    shared->is_over = 1, close(release[1]);
    for (int status, left = REPEATED_COUNT + HELD_COUNT; left; left--) CHECK(wait(&status) > 0 && status == 0);
    return printf("ok"), 0;
}
