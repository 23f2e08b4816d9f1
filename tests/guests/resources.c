// Signal-driven I/O, leases, and what a process can learn of its memory and locks.
#include "check.h"
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

static int mentions(const char *path, const char *part) {
    char line[512];
    FILE *file = fopen(path, "r");
    while (fgets(line, sizeof line, file))
        if (strstr(line, part)) return 1;
    return 0;
}

static void signals(void) {
    sigset_t set;
    siginfo_t info;
    int ends[2], status;
    sigemptyset(&set);
    sigaddset(&set, SIGRTMIN);
    sigprocmask(SIG_BLOCK, &set, 0);
    CHECK(pipe(ends) == 0 && fcntl(ends[0], F_SETOWN, getpid()) == 0 && fcntl(ends[0], F_GETOWN) == getpid());
    CHECK(fcntl(ends[0], F_SETSIG, SIGRTMIN) == 0 && fcntl(ends[0], F_SETFL, O_ASYNC) == 0);
    CHECK(write(ends[1], "", 1) == 1 && sigwaitinfo(&set, &info) == SIGRTMIN);
    CHECK(info.si_code == POLL_IN && info.si_fd == ends[0]);

    int writer = creat("leased", 0600), reader = open("leased", O_RDONLY);
    FAILS(fcntl(reader, F_SETLEASE, F_RDLCK), EAGAIN);
    close(writer);
    CHECK(fcntl(reader, F_SETSIG, SIGRTMIN) == 0 && fcntl(reader, F_SETLEASE, F_RDLCK) == 0);
    FAILS(open("leased", O_WRONLY | O_NONBLOCK), EAGAIN);
    CHECK(sigwaitinfo(&set, &info) == SIGRTMIN && info.si_fd == reader && fcntl(reader, F_GETLEASE) == F_UNLCK);
    if (!fork()) _exit(open("leased", O_WRONLY) < 0);
    CHECK(fcntl(reader, F_SETLEASE, F_UNLCK) == 0 && wait(&status) > 0 && status == 0);

    char line[64];
    sprintf(line, "FLOCK  ADVISORY  WRITE %d ", getpid());
    CHECK(!mentions("/proc/locks", line) && flock(reader, LOCK_EX) == 0 && mentions("/proc/locks", line));
}

static void memory(void) {
    unsigned char pages[3];
    struct rusage before, after;
    getrusage(RUSAGE_SELF, &before);
    char *area = mmap(0, 77 << 12, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    area[4096] = 1;
    CHECK(mincore(area, 3 << 12, pages) == 0 && !memcmp(pages, "\0\1\0", 3));
    memset(area, 1, 77 << 12);
    CHECK(mprotect(area, 77 << 12, PROT_READ | PROT_EXEC) == 0);
    CHECK(mentions("/proc/self/smaps", "Private_Dirty:       308 kB"));
    getrusage(RUSAGE_SELF, &after);
    CHECK(after.ru_maxrss > 0 && after.ru_minflt >= before.ru_minflt + 77);
}

int main(void) {
    signals();
    memory();
    puts("ok");
}
