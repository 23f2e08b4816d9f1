// random_operations SEED [ROOT]: prints the outcomes of random calls on the memory map, or on the files below ROOT.
#include "check.h"
#include <dirent.h>
#include <fcntl.h>
#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

enum { STEPS = 1500, PAGE = 4096, PAGES = 24 };
static unsigned long state;

static unsigned below(unsigned limit) {
  state = state * 6364136223846793005 + 1442695040888963407;
  return (state >> 33) % limit;
}

static long show(const char *call, long result) {
  printf(" %s %s", call, result == -1 ? strerrorname_np(errno) : "ok");
  return result;
}
#define TRY(call, ...) show(#call, (long)call(__VA_ARGS__))

static void random_path(char *path) {
  static const char *const names[] = {"a", "b", "c", "d", "a", "b", "c", "d", "a", "b", ".", ".."};
  strcpy(path, below(6) ? "" : "/");
  for (int left = below(5) / 2; left >= 0; left--) {
    strcat(path, names[below(12)]);
    if (left || !below(12)) strcat(path, "/");
  }
  printf(" %s", path);
}

static void describe(const struct stat *it) {
  printf(" %o", it->st_mode);
  if (!S_ISDIR(it->st_mode)) printf(" %ld %ld", it->st_size, it->st_nlink);
}

static void change_files(int step) {
  static const int opens[] = {O_RDONLY, O_RDONLY | O_NOFOLLOW, O_RDONLY | O_DIRECTORY, O_RDWR, O_RDWR | O_CREAT,
                              O_RDWR | O_CREAT | O_EXCL, O_RDWR | O_CREAT | O_TRUNC, O_WRONLY | O_APPEND};
  char one[32], other[32], text[64] = "";
  random_path(one);
  random_path(other);
  struct stat status;
  struct dirent **entries;
  int choice = below(24), fd, count;
  printf(" [%d]", choice);
  switch (choice) {
    case 0 ... 1: TRY(mkdir, one, 0755); break;
    case 2: TRY(rmdir, one); break;
    case 3 ... 4: TRY(unlink, one); break;
    case 5: TRY(symlink, other, one); break;
    case 6: TRY(linkat, AT_FDCWD, one, AT_FDCWD, other, step % 2 * AT_SYMLINK_FOLLOW); break;
    case 7 ... 9: TRY(renameat2, AT_FDCWD, one, AT_FDCWD, other, choice - 7); break;
    case 10: TRY(truncate, one, step % 9); break;
    case 11: TRY(chmod, one, 0700 + step % 2 * 055); break;
    case 12: TRY(readlink, one, text, sizeof text - 1); break;
    case 13 ... 14:
      if (!TRY(fstatat, AT_FDCWD, one, &status, choice % 2 * AT_SYMLINK_NOFOLLOW)) describe(&status);
      break;
    case 15:
      count = TRY(scandir, one, &entries, NULL, alphasort);
      for (int i = 0; i < count; i++) printf(" %s:%d", entries[i]->d_name, entries[i]->d_type);
      // The working directory is left again, since one that is removed is another subject.
      if (!TRY(chdir, one)) CHECK(getcwd(text, sizeof text) && chdir("/") == 0);
      break;
    default:
      if ((fd = TRY(open, one, opens[choice - 16], 0644)) < 0) break;
      count = TRY(read, fd, text, 40);
      for (int i = 0; i < count; i++) text[i] = text[i] > ' ' ? text[i] : '_';
      TRY(write, fd, &"0123456789"[step % 10], 1);
      close(fd);
  }
  printf(" %s", text);
}

static char *area;
static int file;
static sigjmp_buf recovery;

static void recover(int signal) { siglongjmp(recovery, signal); }

static void touch(volatile char *page, int value) {
  int signal = sigsetjmp(recovery, 1);
  if (signal) printf(signal == SIGBUS ? " bus" : " -");
  else if (value) *page = value;
  else printf(" %d", *page);
}

static void change_memory(int step) {
  static const int protections[] = {PROT_NONE, PROT_READ, PROT_READ | PROT_WRITE, PROT_READ | PROT_WRITE};
  int first = below(PAGES), count = 1 + below(4), other = below(PAGES), protection = protections[below(4)];
  char *start = area + first * PAGE;
  size_t size = count * PAGE;
  int choice = below(14), sharing = below(2) ? MAP_PRIVATE : MAP_SHARED;
  printf(" [%d] %d+%d %d %d %d", choice, first, count, other, protection, sharing);
  switch (choice) {
    case 0 ... 1: TRY(mmap, start, size, protection, sharing | MAP_ANONYMOUS | MAP_FIXED, -1, 0); break;
    case 2: TRY(mmap, start, size, protection, sharing | MAP_FIXED, file, other % 8 * PAGE); break;
    case 3: TRY(mmap, start, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0); break;
    case 4: TRY(munmap, start, size); break;
    case 5 ... 6: TRY(mprotect, start, size, protection); break;
    // One page at a time: what may move at once depends on which areas a kernel merges.
    case 7:
      if (msync(start, PAGE, MS_ASYNC) == 0) TRY(mremap, start, PAGE, size, MREMAP_MAYMOVE | MREMAP_FIXED, area + other * PAGE);
      break;
    case 8: TRY(mremap, start, PAGE, size, 0); break;
    case 9: TRY(madvise, start, size, MADV_DONTNEED); break;
    case 10: TRY(pread, file, start, 1, other % 8 * PAGE); break;
    default:
      for (int i = 0; i < count; i++) touch(start + i * PAGE, 1 + step % 99);
  }
  for (int i = 0; i < 3; i++) touch(area + below(PAGES) * PAGE, 0);
}

int main(int count, char **words) {
  static char buffer[1 << 16];
  setvbuf(stdout, buffer, _IOFBF, sizeof buffer);
  state = atoi(words[1]);
  umask(022);
  if (count > 2) {
    CHECK(chroot(words[2]) == 0 && chdir("/") == 0);
  } else {
    area = mmap(NULL, (PAGES + 8) * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK((file = open(".", O_TMPFILE | O_RDWR, 0600)) >= 0 && ftruncate(file, 8 * PAGE) == 0);
    signal(SIGSEGV, recover), signal(SIGBUS, recover);
  }
  for (int step = 0; step < STEPS; step++) (count > 2 ? change_files : change_memory)(step), puts("");
}
