// Prints the seconds of the monotonic and boot clocks, and checks that every way to read or wait on one agrees.
#include "check.h"
#include <linux/futex.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <sys/timerfd.h>

static double seconds(struct timespec time) { return time.tv_sec + time.tv_nsec / 1e9; }

static struct timespec now(int clock) {
    struct timespec before, between, after;
    CHECK(!clock_gettime(clock, &before) && !syscall(SYS_clock_gettime, clock, &between) && !clock_gettime(clock, &after));
    CHECK(after.tv_nsec >= 0 && after.tv_nsec < 1000000000);
    CHECK(seconds(before) <= seconds(between) && seconds(between) <= seconds(after));
    return after;
}

static struct timespec soon(int clock) {
    struct timespec time = now(clock);
    time.tv_nsec += 20000000;
    return (struct timespec){time.tv_sec + time.tv_nsec / 1000000000, time.tv_nsec % 1000000000};
}

int main(void) {
    int clocks[] = {CLOCK_MONOTONIC, CLOCK_BOOTTIME};
    for (int index = 0; index < 2; index++) {
        int clock = clocks[index], timer = timerfd_create(clock, 0);
        struct timespec due = soon(clock);
        CHECK(clock_nanosleep(clock, TIMER_ABSTIME, &due, 0) == 0 && seconds(now(clock)) >= seconds(due));
        CHECK(timerfd_settime(timer, TFD_TIMER_ABSTIME, &(struct itimerspec){.it_value = due = soon(clock)}, 0) == 0);
        CHECK(read(timer, &(long){0}, 8) == 8 && seconds(now(clock)) >= seconds(due));
        printf("%ld ", now(clock).tv_sec);
    }
    struct timespec due = soon(CLOCK_MONOTONIC);
    FAILS(syscall(SYS_futex, &(int){0}, FUTEX_WAIT_BITSET, 0, &due, 0, -1), ETIMEDOUT);
    CHECK(seconds(now(CLOCK_MONOTONIC)) >= seconds(due));
    CHECK(labs(now(CLOCK_MONOTONIC_COARSE).tv_sec - due.tv_sec) < 600 && labs(now(CLOCK_MONOTONIC_RAW).tv_sec - due.tv_sec) < 600);
    struct sysinfo system;
    CHECK(sysinfo(&system) == 0 && labs(system.uptime - now(CLOCK_BOOTTIME).tv_sec) < 600);
}
