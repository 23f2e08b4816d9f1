// Usage: hostile SEED CALLS BACK_END. Runs rounds of wild calls, while a well-behaved process checks its own work.
// The seed fixes each thread's calls, but not how the threads interleave.
#include "headers.h"

#include "shape.h"
#include "calls.h"
#include "mischief.h"
#include "round.h"

enum { CALLS_A_ROUND = 20000 };

// False if the round has taken the memory that it needs.
static int behave_well(uint64_t token) {
    int ends[2] = {-1, -1}, status = -1, file = memfd_create("", 0);
    uint64_t piped = 0, stored = 0;
    errno = 0;
    pid_t child = file < 0 || pipe(ends) ? -1 : fork();
    if (child == 0) {
        if (write(ends[1], &token, 8) == 8 && write(file, &token, 8) == 8) execl("/proc/self/exe", "hostile", NULL);
        _exit(errno);
    }
    int error = child < 0 ? errno : (CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status)), WEXITSTATUS(status));
    if (error) CHECK(error == ENOMEM || error == ENOSPC || error == ENFILE);
    else CHECK(read(ends[0], &piped, 8) == 8 && pread(file, &stored, 8, 0) == 8 && piped == token && stored == token);
    close(file), close(ends[0]), close(ends[1]);
    return !error;
}

static struct tally play_round(struct dice *dice) {
    uid_t user = getuid();
    gid_t group = getgid();
    struct dice own = {roll(dice)};
    memset(tallies, 0, PAGE);
    chmod("decoy", 0777), chmod("copy", 0777), chmod("/etc", 0755);
    int spaces = CLONE_NEWUSER | CLONE_NEWPID | CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS, status;
    pid_t round = syscall(SYS_clone, spaces | SIGCHLD, 0, 0, 0, 0);
    if (round == 0) run_round(&own, user, group);
    CHECK(round > 0);
    for (uint32_t before = 0, looks = 0, stalls = 0; total().made < CALLS_A_ROUND && looks < 200; looks++) {
        usleep(20000);
        if (looks % 16 == 3) behave_well(roll(&own));
        stalls = before && total().made - before < 10 ? stalls + 1 : 0;
        if (stalls == 8) break;
        before = total().made;
    }
    CHECK(kill(round, SIGKILL) == 0 && waitpid(round, &status, 0) == round);
    CHECK(total().made || !WIFEXITED(status));
    CHECK(behave_well(roll(&own)));
    // A count that a wild write has spoilt is not believed.
    return total().made < 50 * CALLS_A_ROUND ? total() : (struct tally){0};
}

int main(int count, char **arguments) {
    if (count != 4) return 0;
    refuse_to_run_on_a_host();
    struct dice dice = {strtoul(arguments[1], 0, 0)};
    long wanted = atol(arguments[2]), made = 0, succeeded = 0, rounds = 0;
    stub = getauxval(AT_SYSINFO_EHDR) - PAGE, has_slots = !strcmp(arguments[3], "seccomp");
    mkdir("root", 0777);
    CHECK(mmap(tallies, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == tallies);
    for (int fifths = 1; fifths <= 5; fifths++) {
        for (; made < wanted / 5 * fifths; rounds++) {
            struct tally tally = play_round(&dice);
            made += tally.made, succeeded += tally.succeeded;
        }
        char report[100];
        sprintf(report, "%ld calls, of which %ld succeeded, in %ld rounds", made, succeeded, rounds);
        pause_at(report);
    }
    CHECK(succeeded > made / 10);
}
