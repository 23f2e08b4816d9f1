// Usage: glutton ROUNDS. Children use up the memory in several ways, one at a time, and nobody else may die of it.
#include "headers.h"
#include <pthread.h>

enum { BANQUET = 1 << 30 };

static char *fresh_pages(void) {
    char *pages = mmap(0, BANQUET, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(pages != MAP_FAILED);
    return pages;
}

// It is the Sentry that touches these pages first.
static void read_by(long step) {
    int zero = open("/dev/zero", O_RDONLY);
    for (char *next = fresh_pages(), *end = next + BANQUET; next < end; next += step) CHECK(read(zero, next, step) == step);
}

static void *rest(void *started) {
    pthread_barrier_wait(started);
    for (;;) pause();
}

static void one_read(void) { read_by(BANQUET); }
static void small_reads(void) { read_by(16 << 10); }
static void stores_among_threads(void) {
    enum { THREADS = 4 };
    pthread_barrier_t started;
    CHECK(pthread_barrier_init(&started, 0, THREADS) == 0);
    for (int count = 1; count < THREADS; count++) CHECK(pthread_create(&(pthread_t){0}, 0, rest, &started) == 0);
    pthread_barrier_wait(&started);
    memset(fresh_pages(), 1, BANQUET);
}

int main(int count, char **arguments) {
    refuse_to_run_on_a_host();
    CHECK(count == 2);
    void (*const ways[])(void) = {one_read, small_reads, stores_among_threads};
    for (int round = 0; round < atoi(arguments[1]); round++)
        for (size_t way = 0; way < sizeof ways / sizeof *ways; way++) {
            int status;
            pid_t child = fork();
            if (child == 0) ways[way](), _exit(0);
            CHECK(waitpid(child, &status, 0) == child && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
        }
    dprintf(1, "alive\n");
}
