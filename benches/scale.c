// Does one kind of work on COUNT things, and prints the microseconds for each. Usage: scale KIND COUNT
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MUST(ok) do { if (!(ok)) { perror(#ok); exit(1); } } while (0)
#define EACH for (int i = 0; i < count; i++)

static int count;
static pthread_barrier_t barrier;

static void limit_descriptors(rlim_t limit) { MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit, limit}) == 0); }

static const char *name(const char *format, int first, int second) {
  static char text[32];
  sprintf(text, format, first, second);
  return text;
}

static void *meet(void *unused) {
  for (int round = 0; round < 5; round++) pthread_barrier_wait(&barrier);
  return unused;
}

static void threads(void) {
  pthread_t *all = calloc(count, sizeof *all);
  pthread_barrier_init(&barrier, 0, count);
  EACH MUST(pthread_create(&all[i], 0, meet, 0) == 0);
  EACH MUST(pthread_join(all[i], 0) == 0);
}

static void processes(void) {
  int ends[2];
  MUST(pipe(ends) == 0);
  EACH {
    pid_t child = fork();
    MUST(child >= 0);
    if (!child) _exit(close(ends[1]) || read(ends[0], ends, 1));
  }
  close(ends[1]);
  EACH MUST(wait(0) > 0);
}

static void epoll(void) {
  limit_descriptors(count + 16);
  int set = epoll_create1(0), *all = calloc(count, sizeof *all);
  struct epoll_event event = {.events = EPOLLIN};
  EACH MUST(epoll_ctl(set, EPOLL_CTL_ADD, all[i] = event.data.fd = eventfd(0, 0), &event) == 0);
  eventfd_t value;
  EACH {
    MUST(eventfd_write(all[i], 1) == 0 && epoll_wait(set, &event, 1, -1) == 1);
    MUST(eventfd_read(event.data.fd, &value) == 0 && close(event.data.fd) == 0);
  }
}

static void entries(void) {
  EACH MUST(close(creat(name("%d", i, 0), 0644)) == 0);
  DIR *directory = opendir(".");
  struct stat status;
  for (struct dirent *entry; (entry = readdir(directory));) MUST(stat(entry->d_name, &status) == 0);
  EACH MUST(unlink(name("%d", i, 0)) == 0);
}

static void files(void) {
  limit_descriptors(4096);
  EACH {
    MUST(i % 100 || mkdir(name("%d", i / 100, 0), 0755) == 0);
    int fd = creat(name("%d/%d", i / 100, i), 0644);
    MUST(write(fd, "x", 1) == 1 && close(fd) == 0);
  }
  EACH {
    int fd = open(name("%d/%d", i / 100, i), O_RDONLY);
    MUST(read(fd, &(char){0}, 1) == 1 && close(fd) == 0);
  }
}

static void mappings(void) {
  char **all = calloc(count, sizeof *all);
  // Neighbours differ, so that none merge.
  EACH MUST((all[i] = mmap(0, 4096, i % 2 ? PROT_READ : PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) != MAP_FAILED);
  EACH MUST(mprotect(all[i], 4096, i % 2 ? PROT_NONE : PROT_READ) == 0);
  EACH MUST(munmap(all[i], 4096) == 0);
}

int main(int argc, char **argv) {
  const struct { const char *name; void (*run)(void); } kinds[] = {
      {"threads", threads}, {"processes", processes}, {"epoll", epoll},
      {"entries", entries}, {"files", files},         {"mappings", mappings},
  };
  MUST(argc == 3 && (count = atoi(argv[2])) > 0);
  for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++) {
    if (strcmp(argv[1], kinds[i].name)) continue;
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    kinds[i].run();
    clock_gettime(CLOCK_MONOTONIC, &end);
    printf("%.2f\n", ((end.tv_sec - start.tv_sec) * 1e6 + (end.tv_nsec - start.tv_nsec) / 1e3) / count);
    return 0;
  }
  return 2;
}
