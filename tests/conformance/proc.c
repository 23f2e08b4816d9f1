#include "check.h"
#include <sys/prctl.h>
#include <sys/sysinfo.h>

static long figure(const char *path, const char *label) {
  const char *found = strstr(text_of(path), label);
  CHECK(found);
  return atol(found + strlen(label));
}

TEST(a_descriptor_shows_its_path_and_offset) {
  char path[64], target[PAGE] = {0};
  int fd = file_with("file", "abc");
  sprintf(path, "/proc/self/fdinfo/%d", fd);
  CHECK(!strncmp(text_of(path), "pos:\t3\nflags:\t", 14));
  sprintf(path, "/proc/self/fd/%d", fd), OK(unlink("file")), OK(readlink(path, target, PAGE));
  CHECK(strstr(target, "/file (deleted)") && !strcmp(text_of(path), "abc"));
}

TEST(reads_and_resident_pages_are_counted) {
  static char block[50000];
  long read_before = figure("/proc/self/io", "rchar:"), resident_before = figure("/proc/self/status", "VmRSS:");
  EQUAL(read(OK(open("/dev/zero", O_RDONLY)), block, sizeof block), sizeof block);
  memset(OK(mmap(0, 16 << 20, READ_WRITE, ANONYMOUS, -1, 0)), 1, 16 << 20);
  CHECK(figure("/proc/self/io", "rchar:") - read_before >= sizeof block);
  CHECK(figure("/proc/self/status", "VmRSS:") - resident_before >= 15 << 10);
}

TEST(status_and_maps_describe_the_process) {
  char line[64];
  char *page = OK(mmap(0, PAGE, PROT_WRITE | PROT_EXEC, ANONYMOUS, -1, 0));
  OK(prctl(PR_SET_NAME, "a) name"));
  CHECK(strstr(text_of("/proc/self/stat"), " (a) name) R "));
  EQUAL(figure("/proc/thread-self/status", "PPid:"), getppid());
  sprintf(line, "%lx-%lx -wxp 00000000", (long)page, (long)page + PAGE);
  CHECK(strstr(text_of("/proc/self/maps"), line));
}

static void *wait_for_ever(void *unused) { return (void *)(long)pause(); }

TEST(the_links_of_the_task_directory_count_threads) {
  struct stat status;
  pthread_t thread;
  CHECK(!stat("/proc/self/task", &status) && status.st_nlink == 3);
  EQUAL(pthread_create(&thread, 0, wait_for_ever, 0), 0);
  CHECK(!stat("/proc/self/task", &status) && status.st_nlink == 4);
}

static long all_ticks(void) {
  long total = 0;
  for (char *next = (char *)text_of("/proc/stat") + 3; *next == ' ';) total += strtol(next, &next, 10);
  return total;
}

TEST(the_machines_figures_agree_and_advance) {
  struct sysinfo machine;
  OK(sysinfo(&machine));
  EQUAL(figure("/proc/meminfo", "MemTotal:"), machine.totalram * machine.mem_unit >> 10);
  for (long first = all_ticks(); all_ticks() <= first;) usleep(10000);
}

TEST(pagemap_shows_which_pages_are_present) {
  char *pages = OK(mmap(0, 2 * PAGE, READ_WRITE, ANONYMOUS, -1, 0));
  uint64_t entries[2];
  int fd = OK(open("/proc/self/pagemap", O_RDONLY));
  pages[PAGE] = 1;
  EQUAL(pread(fd, entries, sizeof entries, (uintptr_t)pages / PAGE * 8), sizeof entries);
  CHECK(entries[0] >> 61 == 0 && entries[1] >> 61 == 4);
  FAILS(pread(fd, entries, 4, 0), EINVAL);
}

TEST(the_configuration_can_be_unpacked) {
  if (access("/proc/config.gz", R_OK)) SKIP("this kernel does not keep its configuration");
  EQUAL(system("gzip -t /proc/config.gz && gzip -dc /proc/config.gz | grep -x CONFIG_FUTEX=y >found"), 0);
}

TEST(the_map_answers_queries) {
  enum { WRITABLE = 2, OR_NEXT = 16, QUERY = 0xc0686611 };
  struct query { uint64_t size, flags, address, start, end, rights, page, offset, inode, device, name_size, name, build_id; } found;
  char name[PAGE], *pages = OK(mmap(0, 3 * PAGE, PROT_READ, MAP_SHARED, file_with("file", ""), 0));
  int maps = OK(open("/proc/self/maps", O_RDONLY));
  OK(munmap(pages, PAGE));
  found = (struct query){sizeof found, OR_NEXT, (long)pages, .name_size = sizeof name, .name = (long)name};
  if (ioctl(maps, QUERY, &found) && errno == ENOTTY) SKIP("this kernel has no PROCMAP_QUERY");
  CHECK(found.start == (long)pages + PAGE && found.end == found.start + 2 * PAGE && found.offset == PAGE && found.rights == 9);
  CHECK(found.name_size == strlen(name) + 1 && !strcmp(strrchr(name, '/'), "/file"));
  found.name_size = 2;
  FAILS(ioctl(maps, QUERY, &found), ENAMETOOLONG);
  FAILS(ioctl(maps, QUERY, &(struct query){sizeof found, WRITABLE, found.start}), ENOENT);
  FAILS(ioctl(maps, QUERY, &(struct query){sizeof found, 0, found.start - 1}), ENOENT);
}

// By its number in proc(5).
static long stat_field(const char *path, int number) {
  const char *next = strrchr(text_of(path), ')');
  for (int field = 2; field < number; field++) next = strchr(next + 1, ' ');
  return atol(next);
}

TEST(stat_counts_page_faults) {
  long before = stat_field("/proc/self/stat", 10);
  pthread_t thread;
  char *pages = OK(mmap(0, 200 * PAGE, READ_WRITE, ANONYMOUS, -1, 0));
  // One huge page would take one fault.
  madvise(pages, 200 * PAGE, MADV_NOHUGEPAGE);
  memset(pages, 1, 200 * PAGE);
  CHECK(stat_field("/proc/self/stat", 10) >= before + 200);
  EQUAL(pthread_create(&thread, 0, wait_for_ever, 0), 0);
  CHECK(stat_field("/proc/self/stat", 10) >= before + 200 && stat_field("/proc/thread-self/stat", 10) >= 200);
}

TEST(status_has_the_peak_size_and_shared_memory) {
  long shared = figure("/proc/self/status", "RssShmem:"), size = figure("/proc/self/status", "VmSize:");
  char *pages = OK(mmap(0, 64 << 20, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  memset(pages, 1, 8 << 20);
  CHECK(figure("/proc/self/status", "RssShmem:") - shared >= 7 << 10 && figure("/proc/self/status", "VmPTE:") > 0);
  OK(munmap(pages, 64 << 20));
  CHECK(figure("/proc/self/status", "VmPeak:") >= size + (64 << 10));
  EQUAL(reap(CHILD(CHECK(figure("/proc/self/status", "VmPeak:") < size + (32 << 10)))), 0);
  block(SIGRTMIN), raise(SIGRTMIN), raise(SIGRTMIN);
  CHECK(figure("/proc/self/status", "SigQ:") >= 2);
}

TEST(the_oom_score_follows_its_adjustments) {
  EQUAL(write(OK(open("/proc/self/oom_score_adj", O_WRONLY)), "1000", 4), 4);
  CHECK(figure("/proc/self/oom_score", "") / 10 == 133 && figure("/proc/self/oom_adj", "") == 15);
  FAILS(write(OK(open("/proc/self/oom_adj", O_WRONLY)), "16", 2), EINVAL);
  EQUAL(write(OK(open("/proc/self/oom_adj", O_WRONLY)), "15", 2), 2);
  EQUAL(figure("/proc/self/oom_score_adj", ""), 1000);
}

TEST(descriptors_are_counted) {
  struct stat before, after;
  OK(stat("/proc/self/fd", &before));
  for (int count = 0; count < 100; count++) OK(open("/dev/null", O_RDONLY));
  OK(stat("/proc/self/fd", &after));
  // Before Linux 6.2 the size is always 0.
  EQUAL(after.st_size - before.st_size, before.st_size ? 100 : 0);
  CHECK(figure("/proc/sys/fs/file-nr", "") >= 50);
}

TEST(a_descriptor_shows_its_own_locks) {
  char path[64];
  int holder = file_with("file", "abc"), other = OK(open("file", O_RDONLY));
  OK(fcntl(holder, F_OFD_SETLK, &(struct flock){F_WRLCK, SEEK_SET, 1, 2}));
  sprintf(path, "/proc/self/fdinfo/%d", holder);
  CHECK(strstr(text_of(path), "\nlock:\t1: OFDLCK ADVISORY  WRITE -1 ") && strstr(text_of(path), " 1 2\n"));
  sprintf(path, "/proc/self/fdinfo/%d", other);
  CHECK(!strstr(text_of(path), "lock:"));
}

TEST(a_cpu_and_its_node_name_each_other) {
  if (access("/sys/devices/system/node/node0", F_OK)) SKIP("this kernel has no NUMA");
  OK(access("/sys/devices/system/node/node0/cpu0/node0/cpulist", R_OK));
}
