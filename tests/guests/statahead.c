// Calls stat on a directory's files in order, while they change. Each result must be that of statx, which no stub answers.
#include "check.h"
#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

enum { FILES = 60, NEXT = 40 };

static int directory;
static char paths[FILES][256];

static void name_files(const char *prefix) {
    for (int index = 0; index < FILES; index++) sprintf(paths[index], "%s%02d", prefix, index);
}

static void list(const char *path) {
    DIR *stream = opendir(path);
    while (readdir(stream)) {}
    closedir(stream);
}

static void fill(const char *path, int first_size) {
    CHECK(!mkdir(path, 0755) && !chdir(path));
    name_files("");
    for (int index = 0; index < FILES; index++) {
        int file = open(paths[index], O_CREAT | O_WRONLY, 0644);
        CHECK(!ftruncate(file, first_size + index) && !close(file));
    }
    CHECK(!chdir(".."));
}

static void compare(int at, const char *path, int flags, int error, const struct stat *got) {
    struct statx wanted;
    CHECK(error == (statx(at, path, flags, STATX_BASIC_STATS, &wanted) ? errno : 0));
    CHECK(error || (got->st_ino == wanted.stx_ino && got->st_size == wanted.stx_size && got->st_mode == wanted.stx_mode));
    CHECK(error || (got->st_nlink == wanted.stx_nlink && got->st_ctim.tv_nsec == wanted.stx_ctime.tv_nsec));
}

static int call(int number, int at, const char *path, struct stat *status, int flags) {
    int result = number == SYS_newfstatat ? syscall(number, (long)at, path, status, flags) : syscall(number, path, status);
    return result ? errno : 0;
}

// `change` runs before the call for NEXT, and the results from there on are checked.
static void sweep(int number, int at, int flags, void (*change)(void)) {
    struct stat got[FILES];
    int errors[FILES];
    for (int round = 0; round < 4; round++)
        for (int index = 0; index < FILES; index++) {
            if (change && round == 3 && index == NEXT) change();
            errors[index] = call(number, at, paths[index], &got[index], flags);
        }
    for (int index = change ? NEXT : 0; index < FILES; index++) compare(at, paths[index], flags, errors[index], &got[index]);
}

static void each_form_of_the_call(void) {
    CHECK(!unlink("a/20") && !symlink("21", "a/20") && !unlink("a/30") && !mkdir("a/30", 0755) && !link("a/45", "twin"));
    char far[256] = {};
    for (int step = 0; step < 124; step++) strcat(far, "./");
    char *prefixes[] = {"a/", "b/../a//", "/proc/self/cwd/a/", strcat(far, "a/")};
    for (int index = 0; index < 4; index++) {
        list("a"), name_files(prefixes[index]);
        sweep(SYS_stat, AT_FDCWD, 0, 0);
        sweep(SYS_lstat, AT_FDCWD, AT_SYMLINK_NOFOLLOW, 0);
        sweep(SYS_newfstatat, AT_FDCWD, 0, 0);
        sweep(SYS_newfstatat, AT_FDCWD, AT_SYMLINK_NOFOLLOW, 0);
    }
}

static void other_arguments_get_other_answers(void) {
    struct stat status;
    int other = open("a", O_PATH);
    list("b"), name_files("");
    for (int index = 0; index < FILES * 20; index++) {
        for (int before = 0; before < 12; before++) CHECK(!fstatat(directory, paths[before], &status, 0));
        switch (index % 6) {
        case 0: FAILS(fstatat(directory, "12", (void *)0x20000, 0), EFAULT); break;
        case 1: FAILS(fstatat(directory, "12", &status, 1), EINVAL); break;
        case 2: FAILS(fstatat(directory, "12/", &status, 0), ENOTDIR); break;
        case 3: FAILS(fstatat(directory, "2", &status, 0), ENOENT); break;
        case 4: CHECK(!fstatat(other, "12", &status, 0) && status.st_size == 12); break;
        case 5: CHECK(!fstatat(directory, "14", &status, 0) && status.st_size == 114); break;
        }
    }
}

static void resize(void) {
    static int size;
    CHECK(!truncate("b/40", ++size));
}

static void swap(void) { CHECK(!rename("b/40", "spare") && !rename("b/41", "b/40") && !rename("spare", "b/41")); }

static void remove_file(void) { unlink("b/40"); }

static void close_directory(void) { close(directory); }

static void change_directory(void) { CHECK(!chdir("../a")); }

// Another task makes the change, and this one makes no call meanwhile.
static struct { void (*_Atomic change)(void); } *shared;
static void (*wanted_change)(void);

static void ask_for_change(void) {
    for (shared->change = wanted_change; shared->change;) sched_yield();
}

static void *serve_changes(void *unused) {
    for (;; shared->change = 0) {
        while (!shared->change) sched_yield();
        shared->change();
    }
    return unused;
}

static void changes_show_at_once(void (*change)(void), int is_anothers) {
    wanted_change = change;
    for (int times = 0; times < 10; times++) {
        CHECK(!close(open("b/40", O_CREAT | O_WRONLY, 0644)));
        close(directory);
        directory = open("b", O_RDONLY);
        list("b");
        sweep(SYS_newfstatat, directory, 0, is_anothers ? ask_for_change : change);
    }
}

int main(void) {
    struct stat status;
    for (int times = 0; times < 1000; times++) CHECK(!stat(".", &status) && !syscall(SYS_lstat, ".", &status));
    fill("a", 0), fill("b", 100);
    directory = open("b", O_RDONLY);
    each_form_of_the_call();
    other_arguments_get_other_answers();

    CHECK(!chdir("b"));
    sweep(SYS_lstat, AT_FDCWD, AT_SYMLINK_NOFOLLOW, change_directory);
    CHECK(!chdir(".."));
    shared = mmap(0, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    void (*changes[])(void) = {resize, swap, remove_file, close_directory};
    for (int index = 0; index < 4; index++) changes_show_at_once(changes[index], 0);
    pid_t child = fork();
    if (!child) prctl(PR_SET_PDEATHSIG, SIGKILL), serve_changes(0);
    for (int index = 0; index < 3; index++) changes_show_at_once(changes[index], 1);
    char through_proc[64];
    sprintf(through_proc, "/proc/%d/fd/%d/", child, directory);
    name_files(through_proc), list("b"), wanted_change = close_directory;
    sweep(SYS_newfstatat, AT_FDCWD, 0, ask_for_change);
    name_files("");
    CHECK(!kill(child, SIGKILL) && wait(0) == child);
    CHECK(!pthread_create(&(pthread_t){0}, 0, serve_changes, 0));
    for (int index = 0; index < 4; index++) changes_show_at_once(changes[index], 1);
    puts("done");
}
