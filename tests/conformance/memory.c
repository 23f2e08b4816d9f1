#include "check.h"
#include <sys/prctl.h>
#include <sys/shm.h>

TEST(fork_copies_private_pages_and_shares_shared_ones) {
  char *private = OK(mmap(0, PAGE, READ_WRITE, ANONYMOUS, -1, 0));
  char *shared = OK(mmap(0, PAGE, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  EQUAL(reap(CHILD(*private = *shared = 1)), 0);
  CHECK(*private == 0 && *shared == 1);
}

TEST(advice_changes_what_a_child_inherits) {
  char *pages = OK(mmap(0, 2 * PAGE, READ_WRITE, ANONYMOUS, -1, 0));
  pages[0] = pages[PAGE] = 1;
  OK(madvise(pages, PAGE, MADV_WIPEONFORK)), OK(madvise(pages + PAGE, PAGE, MADV_DONTFORK));
  EQUAL(WTERMSIG(reap(CHILD(EQUAL(pages[0], 0), pages[PAGE] = 2))), SIGSEGV);
  OK(madvise(pages + PAGE, PAGE, MADV_DONTNEED));
  CHECK(pages[0] == 1 && pages[PAGE] == 0);
}

TEST(a_shared_mapping_and_its_file_agree) {
  int fd = file_with("file", "abc");
  volatile char *mapping = OK(mmap(0, 2 * PAGE, READ_WRITE, MAP_SHARED, fd, 0));
  mapping[0] = 'x';
  OK(pwrite(fd, "y", 1, 1));
  CHECK(mapping[1] == 'y' && !strcmp(text_of("file"), "xyc"));
  EQUAL(WTERMSIG(reap(CHILD(mapping[PAGE] = 1))), SIGBUS);
}

TEST(a_read_only_file_cannot_become_writable) {
  file_with("file", "abc");
  int fd = OK(open("file", O_RDONLY));
  FAILS(mmap(0, PAGE, READ_WRITE, MAP_SHARED, fd, 0), EACCES);
  FAILS(mprotect(OK(mmap(0, PAGE, PROT_READ, MAP_SHARED, fd, 0)), PAGE, READ_WRITE), EACCES);
}

TEST(remapping_keeps_the_contents) {
  char *pages = OK(mmap(0, 2 * PAGE, READ_WRITE, ANONYMOUS, -1, 0));
  *pages = 7;
  FAILS(mremap(pages, PAGE, 2 * PAGE, 0), ENOMEM);
  FAILS(mmap(pages, PAGE, PROT_READ, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0), EEXIST);
  EQUAL(*(char *)OK(mremap(pages, PAGE, 99 * PAGE, MREMAP_MAYMOVE)), 7);
  FAILS(mprotect(pages, PAGE, PROT_READ), ENOMEM);
}

TEST(a_syscall_stops_at_a_bad_page) {
  char *pages = OK(mmap(0, 2 * PAGE, READ_WRITE, ANONYMOUS, -1, 0));
  int fd = file_with("file", "abcdef");
  OK(mprotect(pages + PAGE, PAGE, PROT_NONE));
  EQUAL(pread(fd, pages + PAGE - 2, 6, 0), 2);
  FAILS(pread(fd, pages + PAGE, 1, 0), EFAULT);
  FAILS(access(pages + PAGE - 2, F_OK), EFAULT);
  FAILS(syscall(SYS_fstat, fd, pages + PAGE - 8), EFAULT);
}

TEST(memory_that_cannot_be_committed_is_refused_and_leaves_nothing) {
  if (*text_of("/proc/sys/vm/overcommit_memory") == '1') SKIP("this host commits anything");
  size_t huge = 1UL << 45;
  char *old_break = sbrk(0), *room = OK(mmap(0, huge, PROT_NONE, ANONYMOUS, -1, 0));
  OK(munmap(room, huge));
  FAILS(mmap(room, huge, READ_WRITE, ANONYMOUS, -1, 0), ENOMEM);
  FAILS(msync(room, PAGE, MS_ASYNC), ENOMEM);
  EQUAL(syscall(SYS_brk, old_break + (1UL << 43)), old_break);
  EQUAL(syscall(SYS_brk, 0), old_break);
}

static int descend(int depth) {
  volatile char frame[3000] = {1};
  raise(SIGUSR1);
  return depth ? descend(depth - 1) + frame[0] : 0;
}

TEST(the_stack_grows_under_a_signal_frame) {
  OK(setrlimit(RLIMIT_STACK, &(struct rlimit){32 << 20, 32 << 20}));
  count_signal(SIGUSR1, 0);
  CHECK(descend(3200) == 3200 && signals == 3201);
}

TEST(a_removed_segment_lives_while_it_is_attached) {
  struct shmid_ds status;
  int id = OK(shmget(IPC_PRIVATE, PAGE, 0600));
  char *segment = OK(shmat(id, 0, 0));
  OK(shmctl(id, IPC_RMID, 0));
  EQUAL(reap(CHILD(OK(shmctl(id, IPC_STAT, &status)), *segment = status.shm_nattch)), 0);
  EQUAL(*segment, 2);
  OK(shmdt(segment));
  FAILS(shmctl(id, IPC_STAT, &status), EINVAL);
}

static int resident_pages(char *start, int count) {
  unsigned char pages[count];
  OK(mincore(start, count * PAGE, pages));
  int sum = 0;
  while (count--) sum += pages[count] & 1;
  return sum;
}

TEST(pages_are_populated_on_request) {
  char *pages = OK(mmap(0, 4 * PAGE, READ_WRITE, ANONYMOUS, -1, 0));
  char *shared = OK(mmap(0, 2 * PAGE, READ_WRITE, MAP_SHARED, file_with("file", "abc"), 0));
  *pages = 7;
  OK(madvise(pages, 2 * PAGE, MADV_POPULATE_WRITE));
  int is_locked = mlock(pages + 2 * PAGE, 1) == 0;
  CHECK(is_locked || errno == EPERM);
  CHECK(resident_pages(pages, 4) == 2 + is_locked && *pages == 7);
  OK(madvise(shared, PAGE, MADV_POPULATE_WRITE));
  FAILS(madvise(shared, 2 * PAGE, MADV_POPULATE_READ), EFAULT);
  OK(mprotect(pages, PAGE, PROT_READ)), OK(munmap(pages + PAGE, PAGE));
  FAILS(madvise(pages, PAGE, MADV_POPULATE_WRITE), EINVAL);
  FAILS(madvise(pages, 3 * PAGE, MADV_POPULATE_READ), ENOMEM);
}

TEST(a_syscall_can_read_what_is_mapped_only_for_writing) {
  char *pages = OK(mmap(0, 8 * PAGE, PROT_WRITE, ANONYMOUS, -1, 0));
  EQUAL(write(file_with("file", ""), memset(pages, 1, 8 * PAGE), 8 * PAGE), 8 * PAGE);
}

TEST(an_area_cannot_be_split_when_there_are_too_many) {
  long most = atol(text_of("/proc/sys/vm/max_map_count")), made = 0;
  if (most > 100000) SKIP("this host allows too many areas");
  char *room = OK(mmap(0, (most + 1) * 4 * PAGE, PROT_NONE, ANONYMOUS, -1, 0));
  while (made <= most && !munmap(room + (made * 4 + 1) * PAGE, PAGE)) made++;
  CHECK(errno == ENOMEM && made < most && made > most - 1000);
  OK(munmap(room, (most + 1) * 4 * PAGE));
}

TEST(a_reader_of_the_map_is_not_attached_to_a_segment) {
  struct shmid_ds status;
  char maps[32];
  sprintf(maps, "/proc/%d/maps", getpid());
  pid_t reader = CHILD(for (;;) text_of(maps));
  int id = OK(shmget(IPC_PRIVATE, 3 * 4096, 0600));
  char *segment = OK(shmat(id, 0, 0));
  OK(shmctl(id, IPC_RMID, 0));
  for (int round = 0; round < 500; round++) OK(shmctl(id, IPC_STAT, &status)), EQUAL(status.shm_nattch, 1);
  kill(reader, SIGKILL), reap(reader);
  // Linux counts the pieces.
  OK(munmap(segment + 4096, 4096)), OK(shmctl(id, IPC_STAT, &status));
  EQUAL(status.shm_nattch, 2);
}

TEST(a_sealed_mapping_cannot_be_changed) {
  enum { MSEAL = 462 };
  char *pages = OK(mmap(0, 4 * PAGE, READ_WRITE, ANONYMOUS, -1, 0)), *sealed = pages + PAGE;
  *sealed = 1, OK(mprotect(sealed, PAGE, PROT_READ)), OK(munmap(pages + 3 * PAGE, PAGE));
  if (syscall(MSEAL, sealed, 0, 0)) SKIP("this kernel has no mseal");
  FAILS(syscall(MSEAL, sealed + 1, PAGE, 0), EINVAL);
  FAILS(syscall(MSEAL, sealed, PAGE, 1), EINVAL);
  FAILS(syscall(MSEAL, pages, 4 * PAGE, 0), ENOMEM);
  OK(syscall(MSEAL, sealed, 2 * PAGE, 0));
  FAILS(munmap(pages, 2 * PAGE), EPERM);
  FAILS(mprotect(sealed, PAGE, READ_WRITE), EPERM);
  FAILS(mmap(sealed, PAGE, READ_WRITE, ANONYMOUS | MAP_FIXED, -1, 0), EPERM);
  FAILS(mremap(sealed, PAGE, 2 * PAGE, MREMAP_MAYMOVE), EPERM);
  FAILS(mremap(pages, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, sealed), EPERM);
  FAILS(madvise(sealed, PAGE, MADV_DONTNEED), EPERM);
  EQUAL(reap(CHILD(FAILS(munmap(sealed, PAGE), EPERM))), 0);
  OK(madvise(sealed + PAGE, PAGE, MADV_DONTNEED)), OK(munmap(pages, PAGE));
  EQUAL(*sealed, 1);
}

TEST(the_pages_of_a_file_in_memory_are_cached) {
  enum { CACHESTAT = 451 };
  uint64_t counts[5];
  int fd = OK(memfd_create("", 0));
  OK(pwrite(fd, "ab", 2, PAGE - 1)), OK(pwrite(fd, "c", 1, 100 * PAGE));
  if (syscall(CACHESTAT, fd, (uint64_t[]){0, 0}, counts, 0) && errno == ENOSYS) SKIP("this kernel has no cachestat");
  EQUAL(counts[0], 3);
  OK(syscall(CACHESTAT, fd, (uint64_t[]){PAGE + 1, 1}, counts, 0));
  EQUAL(counts[0], 1);
  FAILS(syscall(CACHESTAT, fd, (uint64_t[]){0, 0}, counts, 1), EINVAL);
  FAILS(syscall(CACHESTAT, 999, (uint64_t[]){0, 0}, counts, 0), EBADF);
}

TEST(mdwe_keeps_written_memory_from_being_executed) {
  enum { SET_MDWE = 65, GET_MDWE, REFUSE = 1, NO_INHERIT };
  char *data = OK(mmap(0, PAGE, READ_WRITE, ANONYMOUS, -1, 0));
  if (prctl(GET_MDWE, 0, 0, 0, 0)) SKIP("this kernel has no PR_SET_MDWE");
  FAILS(prctl(SET_MDWE, NO_INHERIT, 0, 0, 0), EINVAL), FAILS(prctl(SET_MDWE, 4, 0, 0, 0), EINVAL);
  EQUAL(reap(CHILD(OK(prctl(SET_MDWE, REFUSE | NO_INHERIT, 0, 0, 0)), EQUAL(reap(CHILD(OK(mprotect(data, PAGE, PROT_EXEC)))), 0))), 0);
  OK(prctl(SET_MDWE, REFUSE, 0, 0, 0)), FAILS(prctl(SET_MDWE, 0, 0, 0, 0), EPERM);
  FAILS(mmap(0, PAGE, READ_WRITE | PROT_EXEC, ANONYMOUS, -1, 0), EACCES), FAILS(mprotect(data, PAGE, PROT_READ | PROT_EXEC), EACCES);
  char *code = OK(mmap(0, PAGE, PROT_READ | PROT_EXEC, ANONYMOUS, -1, 0));
  OK(mprotect(code, PAGE, PROT_EXEC)), FAILS(mprotect(code, PAGE, PROT_WRITE | PROT_EXEC), EACCES);
  EQUAL(reap(CHILD(EQUAL(prctl(GET_MDWE, 0, 0, 0, 0), REFUSE))), 0);
}

TEST(droppable_memory_is_wiped_by_a_fork) {
  enum { DROPPABLE = 8 };
  char *page = mmap(0, PAGE, READ_WRITE, DROPPABLE | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) SKIP("this kernel has no MAP_DROPPABLE");
  *page = 1, EQUAL(reap(CHILD(EQUAL(*page, 0))), 0);
  FAILS(madvise(page, PAGE, MADV_KEEPONFORK), EINVAL), FAILS(madvise(page, PAGE, MADV_DODUMP), EINVAL);
  FAILS(mmap(0, PAGE, PROT_READ, DROPPABLE, file_with("file", "x"), 0), EINVAL);
  FAILS(mmap(0, PAGE, PROT_READ, DROPPABLE | MAP_ANONYMOUS | MAP_GROWSDOWN, -1, 0), EINVAL);
}

TEST(prctl_gives_the_auxiliary_vector) {
  enum { GET_AUXV = 0x41555856 };
  char given[PAGE], listed[PAGE];
  long size = prctl(GET_AUXV, given, sizeof given, 0, 0), length = read(OK(open("/proc/self/auxv", O_RDONLY)), listed, PAGE);
  if (size < 0) SKIP("this kernel has no PR_GET_AUXV");
  CHECK(length > 0 && size >= length && !memcmp(given, listed, length)), EQUAL(prctl(GET_AUXV, 0, 0, 0, 0), size);
}
