// The guest of paths.rs. It names its paths, and for each line "INDEX COUNT" prints the nanoseconds of so many.
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/futex.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MUST(ok) do { if (!(ok)) { perror(#ok); exit(1); } } while (0)

static int file, ends[2];
static char buffer[65536];
static long (*generated)(void);

static void foreseen_call(void) { MUST(getpid() > 0); }
static void patched_call(void) { MUST(lseek(file, 1, SEEK_SET) == 1); }
static void trapped_call(void) { MUST(generated() >= 0); }
static void cached_walk(void) { MUST(stat("/usr/bin/env", &(struct stat){}) == 0); }
static void cached_open(void) { MUST(close(open("/usr/bin/env", O_RDONLY)) == 0); }
static void large_read(void) { MUST(pread(file, buffer, sizeof buffer, 0) == sizeof buffer); }
static void two_gofer_requests(void) { MUST(mkdir("new", 0755) == 0 && rmdir("new") == 0); }
static void two_orders(void) { MUST(munmap(mmap(0, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 4096) == 0); }
static void pipe_transfer(void) { MUST(write(ends[1], buffer, 64) == 64 && read(ends[0], buffer, 64) == 64); }
static void futex_wake(void) { MUST(syscall(SYS_futex, &file, FUTEX_WAKE_PRIVATE, 1) == 0); }

static void new_program(void) {
  pid_t child;
  MUST(posix_spawn(&child, "/bin/true", 0, 0, (char *[]){"true", 0}, environ) == 0 && wait(0) == child);
}

#define PATH(name) {#name, name}
static const struct { const char *name; void (*take)(void); } paths[] = {
    PATH(foreseen_call), PATH(patched_call),       PATH(trapped_call), PATH(cached_walk),
    PATH(cached_open),   PATH(large_read),         PATH(two_orders),   PATH(pipe_transfer),
    PATH(futex_wake),    PATH(two_gofer_requests), PATH(new_program),  {0},
};

static long now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000 + time.tv_nsec;
}

int main(void) {
  MUST((file = open("file", O_RDWR | O_CREAT, 0644)) >= 0 && write(file, buffer, sizeof buffer) > 0 && !pipe(ends));
  // mov eax, SYS_getppid; syscall; ret. Generated code is never patched.
  generated = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  memcpy(generated, (char[]){0xb8, SYS_getppid, 0, 0, 0, 0x0f, 0x05, 0xc3}, 8);
  setlinebuf(stdout);
  for (int i = 0; paths[i].name; i++) printf("%s%c", paths[i].name, paths[i + 1].name ? ' ' : '\n');
  for (long index, count; scanf("%ld %ld", &index, &count) == 2;) {
    long start = now();
    while (count--) paths[index].take();
    printf("%ld\n", now() - start);
  }
}
