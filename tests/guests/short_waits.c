// Short sleeps and waits for private futexes, which a stub serves. All of it holds on Linux.
#include "check.h"
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>

enum { MICROSECOND = 1000, MILLISECOND = 1000000, SECOND = 1000000000, ROUNDS = 2000 };
#define TIME(nanos) (&(struct timespec){(nanos) / SECOND, (nanos) % SECOND})

static atomic_int word, other, done, waiter_id;

static long futex(void *address, int operation, int value, const void *fourth, void *second, int last) {
    return syscall(SYS_futex, address, operation | FUTEX_PRIVATE_FLAG, value, fourth, second, last);
}
static long wait_for(void *address, int value, struct timespec *timeout) { return futex(address, FUTEX_WAIT, value, timeout, 0, 0); }
static long wake(void *address, int count) { return futex(address, FUTEX_WAKE, count, 0, 0, 0); }

static long now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

// Has the call's site patched, and the stub allowed to serve it.
static void heat(void) {
    static int unused;
    for (int times = 0; times < 500; times++) CHECK(wake(&unused, 1) == 0);
}

static pthread_t start(void *(*work)(void *), long argument) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, 0, work, (void *)argument));
    return thread;
}

static long join(pthread_t thread) {
    void *result;
    CHECK(!pthread_join(thread, &result));
    return (long)result;
}

static void bad_arguments(void) {
    void *hole = mmap(0, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *kernel = (void *)-4096;
    FAILS(wait_for(&word, 1, 0), EAGAIN);
    FAILS(wait_for((char *)&word + 1, 0, 0), EINVAL);
    FAILS(wake((char *)&word + 2, 1), EINVAL);
    FAILS(wait_for(hole, 0, 0), EFAULT);
    FAILS(wait_for(0, 0, 0), EFAULT);
    FAILS(wake(kernel, 1), EFAULT);
    CHECK(wake(hole, 1) == 0 && wake(0, 1) == 0);
    FAILS(futex(&word, FUTEX_WAIT_BITSET, 0, 0, 0, 0), EINVAL);
    FAILS(futex(&word, FUTEX_WAKE | FUTEX_CLOCK_REALTIME, 1, 0, 0, 0), ENOSYS);
    struct timespec *bad[] = {&(struct timespec){0, SECOND}, &(struct timespec){0, -1}, &(struct timespec){-1, 1}, hole, kernel};
    for (int index = 0; index < 5; index++) {
        int error = index < 3 ? EINVAL : EFAULT;
        FAILS(wait_for(&word, 1, bad[index]), error);
        FAILS(futex(&word, FUTEX_WAIT_BITSET, 1, bad[index], 0, -1), error);
        FAILS(syscall(SYS_nanosleep, bad[index], 0), error);
        FAILS(syscall(SYS_clock_nanosleep, CLOCK_MONOTONIC, 0, bad[index], 0), error);
    }
    FAILS(syscall(SYS_clock_nanosleep, -1, 0, TIME(1), 0), EINVAL);
}

static void timeouts_are_never_early(void) {
    static const long lengths[] = {0, 1, 300 * MICROSECOND, 2 * MILLISECOND, 2 * MILLISECOND + 1, 5 * MILLISECOND, 100 * MICROSECOND};
    for (int index = 0; index < 14; index++) {
        long length = lengths[index / 2], end = now(CLOCK_MONOTONIC) + length;
        FAILS(wait_for(&word, 0, TIME(length)), ETIMEDOUT);
        CHECK(now(CLOCK_MONOTONIC) >= end);
        end = now(CLOCK_MONOTONIC) + 2 * length;
        CHECK(!syscall(SYS_nanosleep, TIME(length), 0) && !syscall(SYS_clock_nanosleep, CLOCK_REALTIME, 0, TIME(length), 0));
        CHECK(now(CLOCK_MONOTONIC) >= end);
        clockid_t clock = index % 4 < 2 ? CLOCK_REALTIME : CLOCK_MONOTONIC;
        int operation = FUTEX_WAIT_BITSET | (clock == CLOCK_REALTIME ? FUTEX_CLOCK_REALTIME : 0);
        FAILS(futex(&word, operation, 1, TIME(1), 0, -1), EAGAIN);
        end = now(clock) + length;
        FAILS(futex(&word, operation, 0, TIME(end), 0, -1), ETIMEDOUT);
        CHECK(now(clock) >= end);
    }
}

// Waits until `done`, with this timeout if it is not 0. Returns how often it was woken.
static void *wait_repeatedly(void *timeout) {
    long woken = 0;
    heat();
    for (int id = gettid(); !done;) {
        waiter_id = id;
        if (!wait_for(&word, 0, timeout ? TIME((long)timeout) : 0)) woken++;
        else CHECK(errno == ETIMEDOUT || errno == EAGAIN);
    }
    return (void *)woken;
}

static long wake_in_some_way(int way) {
    switch (way % 6) {
    case 0: return futex(&word, FUTEX_WAKE_BITSET, 1, 0, 0, 4);
    case 1: return futex(&other, FUTEX_WAKE_OP, 1, (void *)1, &word, FUTEX_OP(FUTEX_OP_SET, 0, FUTEX_OP_CMP_EQ, 0));
    case 2: return futex(&word, FUTEX_CMP_REQUEUE, 1, 0, &other, 0);
    case 3: return futex(&word, FUTEX_CMP_REQUEUE, 0, (void *)1, &other, 0), wake(&other, 1);
    case 4: return wake(&word, INT_MAX);
    }
    long woken = wake(&word, 1);
    CHECK(woken <= 1);
    return woken;
}

// The value never changes, so a waiter that no wake finds would wait for ever.
static void each_wake_that_is_counted_ends_one_wait(long timeout) {
    pthread_t waiters[] = {start(wait_repeatedly, timeout), start(wait_repeatedly, timeout), start(wait_repeatedly, timeout)};
    long counted = 0;
    for (int round = 0; round < 120; round++) {
        long woken;
        while (!(woken = wake_in_some_way(round))) usleep(50);
        CHECK(woken > 0);
        counted += woken;
        if (round % 40 == 39) usleep(5000);
    }
    done = word = 1;
    counted += wake(&word, INT_MAX);
    for (int index = 0; index < 3; index++) counted -= join(waiters[index]);
    CHECK(counted == 0);
    done = word = 0;
}

static int is_asleep(int id) {
    char text[200];
    sprintf(text, "/proc/self/task/%d/stat", id);
    int file = open(text, O_RDONLY);
    CHECK(read(file, text, sizeof text) > 0 && !close(file));
    return strchr(text, ')')[2] == 'S';
}

// Returns once /proc shows the waiter asleep in a new wait.
static void see_asleep(void) {
    for (int id; !(id = waiter_id) || !is_asleep(id);) usleep(50);
    waiter_id = 0;
}

static void a_thread_that_is_shown_asleep_is_found(void) {
    waiter_id = 0;
    pthread_t waiter = start(wait_repeatedly, 0);
    for (int round = 0; round < 20; round++) {
        see_asleep();
        done = round == 19;
        CHECK(wake_in_some_way(round) == 1);
    }
    CHECK(join(waiter) == 20);
    done = 0;
    waiter = start(wait_repeatedly, MILLISECOND);
    for (int round = 0; round < 20; round++) see_asleep();
    done = 1;
    CHECK(join(waiter) == 0);
    done = 0;
}

static long sleeps(void) {
    struct rusage usage;
    CHECK(!getrusage(RUSAGE_THREAD, &usage));
    return usage.ru_nvcsw;
}

static void sleeps_are_counted(void) {
    long before = sleeps();
    for (int times = 0; times < 20; times++) CHECK(!syscall(SYS_nanosleep, TIME(MILLISECOND), 0));
    CHECK(sleeps() >= before + 10);
}

static atomic_int ticks;
static void on_tick(int number) {
    if (++ticks == 20) word = 1;
}

static void signals_interrupt(void) {
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_tick, .sa_flags = SA_RESTART}, 0);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, 0);
    FAILS(wait_for(&word, 0, 0), EAGAIN);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_tick}, 0);
    FAILS(wait_for(&word, 1, 0), EINTR);
    FAILS(wait_for(&word, 1, TIME(1000L * SECOND)), EINTR);
    while (!syscall(SYS_nanosleep, TIME(2 * MILLISECOND), 0)) continue;
    CHECK(errno == EINTR);
    for (struct timespec left = {0, 2 * MILLISECOND}; syscall(SYS_nanosleep, &left, &left);) CHECK(errno == EINTR);
    setitimer(ITIMER_REAL, &(struct itimerval){0}, 0);
    word = 0;
}

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static pthread_barrier_t barrier;
static sem_t semaphore;
static long turn;

static void *take_turns(void *own) {
    for (int round = 0; round < ROUNDS / 4; round++) {
        pthread_mutex_lock(&mutex);
        while (turn % 4 != (long)own)
            if (round % 2) pthread_cond_wait(&changed, &mutex);
            else {
                long end = now(CLOCK_REALTIME) + 5 * MILLISECOND;
                pthread_cond_timedwait(&changed, &mutex, TIME(end));
            }
        turn++;
        pthread_cond_broadcast(&changed);
        pthread_mutex_unlock(&mutex);
        CHECK(!((long)own % 2 ? sem_post(&semaphore) : sem_wait(&semaphore)));
    }
    return 0;
}

static void *meet(void *unused) {
    long serial = 0;
    for (int round = 0; round < 3; round++) serial += pthread_barrier_wait(&barrier) != 0;
    return (void *)serial;
}

static void the_c_library_works(void) {
    static pthread_t threads[270];
    sem_init(&semaphore, 0, 2);
    for (int index = 0; index < 4; index++) threads[index] = start(take_turns, index);
    for (int index = 0; index < 4; index++) join(threads[index]);
    CHECK(turn == ROUNDS);
    // More than can wait in their stubs.
    pthread_barrier_init(&barrier, 0, 270);
    for (int index = 0; index < 270; index++) threads[index] = start(meet, 0);
    for (int index = 0; index < 270; index++) turn += join(threads[index]);
    CHECK(turn == ROUNDS + 3);
}

static void a_fork_has_futexes_of_its_own(void) {
    pthread_t waiter = start(wait_repeatedly, MILLISECOND);
    if (!fork()) {
        for (int times = 0; times < 200; times++) CHECK(wake(&word, 1) == 0 && !usleep(50));
        _exit(0);
    }
    int status;
    CHECK(wait(&status) > 0 && status == 0);
    done = 1;
    CHECK(join(waiter) == 0);
    done = 0;
}

// Counts in a shared file how often it has woken a thread and slept, and makes no other call.
static void count_for_ever(const char *path) {
    atomic_long *count = mmap(0, 8, PROT_READ | PROT_WRITE, MAP_SHARED, open(path, O_RDWR), 0);
    start(wait_repeatedly, MILLISECOND);
    for (;;) {
        CHECK(!syscall(SYS_nanosleep, TIME(100 * MICROSECOND), 0) && !syscall(SYS_sched_yield));
        FAILS(wait_for(&word, 1, 0), EAGAIN);
        *count += wake(&word, 1);
    }
}

int main(int count, char **arguments) {
    heat();
    if (count > 1) count_for_ever(arguments[1]);
    bad_arguments();
    timeouts_are_never_early();
    each_wake_that_is_counted_ends_one_wait(0);
    each_wake_that_is_counted_ends_one_wait(MILLISECOND);
    each_wake_that_is_counted_ends_one_wait(20 * MILLISECOND);
    a_thread_that_is_shown_asleep_is_found();
    sleeps_are_counted();
    signals_interrupt();
    a_fork_has_futexes_of_its_own();
    the_c_library_works();
    puts("done");
}
