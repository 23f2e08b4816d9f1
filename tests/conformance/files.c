#include "check.h"
#include <dirent.h>
#include <linux/openat2.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <sys/sendfile.h>
#include <sys/uio.h>
#include <sys/xattr.h>

TEST(lookups_name_the_cause_of_their_failure) {
  char long_name[300] = {0};
  file_with("file", "");
  OK(symlink("loop", "loop"));
  FAILS(open("missing/file", O_RDONLY), ENOENT);
  FAILS(open("", O_RDONLY), ENOENT);
  FAILS(open("file/", O_RDONLY), ENOTDIR);
  FAILS(open("file/..", O_RDONLY), ENOTDIR);
  FAILS(open("loop", O_RDONLY), ELOOP);
  FAILS(open(".", O_WRONLY), EISDIR);
  FAILS(open("loop", O_CREAT | O_EXCL, 0), EEXIST);
  FAILS(open(memset(long_name, 'a', 256), O_RDONLY), ENAMETOOLONG);
  FAILS(syscall(SYS_open, 8, O_RDONLY), EFAULT);
}

TEST(duplicates_share_an_offset_and_appends_ignore_it) {
  int fd = file_with("file", "abc"), copy = OK(dup(fd)), appender = OK(open("file", O_WRONLY | O_APPEND));
  OK(lseek(fd, 1, SEEK_SET));
  OK(pwrite(appender, "d", 1, 0));
  expect_read(copy, "bcd");
  EQUAL(lseek(fd, 0, SEEK_CUR), 4);
}

TEST(an_unlinked_file_lives_while_it_is_open) {
  struct stat status;
  int fd = file_with("file", "kept");
  OK(unlink("file")), OK(fchmod(fd, 0600)), OK(fstat(fd, &status)), OK(lseek(fd, 0, SEEK_SET));
  EQUAL(status.st_nlink, 0);
  EQUAL(status.st_mode, S_IFREG | 0600);
  expect_read(fd, "kept");
}

TEST(rename_exchanges_refuses_and_moves_directories) {
  char here[PAGE];
  file_with("a", "first"), OK(mkdir("b", 0755)), OK(mkdir("b/inner", 0755));
  FAILS(renameat2(AT_FDCWD, "a", AT_FDCWD, "b", RENAME_NOREPLACE), EEXIST);
  FAILS(rename("a", "b"), EISDIR);
  FAILS(rename("b", "b/inner/self"), EINVAL);
  OK(chdir("b/inner"));
  OK(renameat2(AT_FDCWD, "../../a", AT_FDCWD, "../../b", RENAME_EXCHANGE));
  CHECK(!strcmp(text_of("../../b"), "first") && strstr(getcwd(here, sizeof here), "/a/inner"));
}

TEST(a_temporary_file_can_be_linked_unless_it_is_exclusive) {
  char path[32];
  int fd = OK(open(".", O_TMPFILE | O_WRONLY, 0600));
  OK(write(fd, "new", 3)), sprintf(path, "/proc/self/fd/%d", fd);
  OK(linkat(AT_FDCWD, path, AT_FDCWD, "named", AT_SYMLINK_FOLLOW));
  CHECK(!strcmp(text_of("named"), "new"));
  sprintf(path, "/proc/self/fd/%d", OK(open(".", O_TMPFILE | O_WRONLY | O_EXCL, 0600)));
  FAILS(linkat(AT_FDCWD, path, AT_FDCWD, "other", AT_SYMLINK_FOLLOW), ENOENT);
}

static long open_resolving(const char *path, int resolve) {
  return syscall(SYS_openat2, AT_FDCWD, path, &(struct open_how){.resolve = resolve}, sizeof(struct open_how));
}

TEST(openat2_confines_the_walk) {
  file_with("file", ""), OK(symlink("/file", "absolute"));
  FAILS(open_resolving("..", RESOLVE_BENEATH), EXDEV);
  FAILS(open_resolving("absolute", RESOLVE_BENEATH), EXDEV);
  FAILS(open_resolving("absolute", RESOLVE_NO_SYMLINKS), ELOOP);
  FAILS(open_resolving("/proc/self/cwd", RESOLVE_NO_MAGICLINKS), ELOOP);
  OK(open_resolving("absolute", RESOLVE_IN_ROOT));
}

TEST(a_path_descriptor_names_a_file_but_opens_nothing) {
  struct statx status;
  OK(symlink("target", "link"));
  int fd = OK(open("link", O_PATH | O_NOFOLLOW));
  FAILS(read(fd, &status, 1), EBADF);
  OK(statx(fd, "", AT_EMPTY_PATH, STATX_BASIC_STATS, &status));
  CHECK(S_ISLNK(status.stx_mode) && status.stx_size == 6);
}

TEST(holes_read_as_zeros_and_can_be_found) {
  char byte = 1;
  int fd = file_with("file", "x");
  OK(pwrite(fd, "y", 1, 1 << 20));
  OK(fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 1 << 20)), OK(pread(fd, &byte, 1, 0));
  EQUAL(byte, 0);
  EQUAL(lseek(fd, 0, SEEK_DATA), 1 << 20);
  FAILS(lseek(fd, 2 << 20, SEEK_HOLE), ENXIO);
}

TEST(data_is_copied_between_files_and_pipes) {
  int from = file_with("from", "abcdef"), to = file_with("to", ""), ends[2];
  off_t offset = 0;
  OK(pipe(ends));
  EQUAL(copy_file_range(from, &offset, to, 0, 2, 0), 2);
  EQUAL(sendfile(to, from, &offset, 2), 2);
  EQUAL(splice(from, &offset, ends[1], 0, 9, 0), 2);
  EQUAL(splice(ends[0], 0, to, 0, 9, 0), 2);
  CHECK(!strcmp(text_of("to"), "abcdef"));
}

TEST(extended_attributes) {
  char value[8];
  int fd = file_with("file", "");
  if (fsetxattr(fd, "user.a", "one", 3, 0) && errno == EOPNOTSUPP) SKIP("this file system has none");
  FAILS(fsetxattr(fd, "user.a", "", 0, XATTR_CREATE), EEXIST);
  FAILS(getxattr("file", "user.a", value, 2), ERANGE);
  EQUAL(getxattr("file", "user.a", value, sizeof value), 3);
  OK(removexattr("file", "user.a"));
  FAILS(fgetxattr(fd, "user.a", 0, 0), ENODATA);
}

TEST(a_listing_survives_removing_each_entry) {
  char name[16];
  int seen = 0;
  for (int i = 0; i < 1200; i++) sprintf(name, "entry-%d", i), OK(symlink("x", name));
  DIR *directory = opendir(".");
  for (struct dirent *entry; (entry = readdir(directory));) seen += entry->d_type == DT_LNK && !unlink(entry->d_name);
  EQUAL(seen, 1200);
}

TEST(times_are_set_and_omitted) {
  struct stat status;
  int fd = file_with("file", "");
  OK(futimens(fd, (struct timespec[]){{1, 2}, {3, 4}}));
  OK(utimensat(AT_FDCWD, "file", (struct timespec[]){{0, UTIME_OMIT}, {5, 6}}, 0)), OK(stat("file", &status));
  CHECK(status.st_atim.tv_nsec == 2 && status.st_mtim.tv_sec == 5 && status.st_mtim.tv_nsec == 6);
  OK(write(fd, "x", 1)), OK(stat("file", &status));
  CHECK(status.st_mtim.tv_sec > 5);
}

TEST(a_sealed_memfd_cannot_change) {
  int fd = OK(memfd_create("sealed", MFD_ALLOW_SEALING));
  OK(ftruncate(fd, PAGE));
  void *mapping = OK(mmap(0, PAGE, READ_WRITE, MAP_SHARED, fd, 0));
  FAILS(fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE), EBUSY);
  OK(munmap(mapping, PAGE)), OK(fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_SHRINK));
  FAILS(write(fd, "x", 1), EPERM);
  FAILS(ftruncate(fd, 0), EPERM);
  FAILS(mmap(0, PAGE, READ_WRITE, MAP_SHARED, fd, 0), EPERM);
}

TEST(record_locks_belong_to_the_process_and_any_close_drops_them) {
  struct flock lock = {.l_type = F_WRLCK, .l_start = 2, .l_len = 3}, found = {.l_type = F_RDLCK};
  int fd = file_with("file", "");
  OK(fcntl(fd, F_SETLK, &lock));
  EQUAL(reap(CHILD(OK(fcntl(fd, F_GETLK, &found)), CHECK(found.l_pid == getppid() && found.l_len == 3))), 0);
  close(open("file", O_RDONLY));
  EQUAL(reap(CHILD(OK(fcntl(fd, F_SETLK, &lock)))), 0);
}

TEST(whole_file_locks_belong_to_the_open_file) {
  int fd = file_with("file", ""), other = OK(open("file", O_RDONLY));
  OK(flock(fd, LOCK_EX));
  FAILS(flock(other, LOCK_SH | LOCK_NB), EAGAIN);
  close(fd);
  OK(flock(other, LOCK_SH | LOCK_NB));
}

static struct inotify_event next_event(int watcher) {
  struct { struct inotify_event event; char name[16]; } record;
  EQUAL(read(watcher, &record, sizeof record), sizeof record);
  return record.event;
}

TEST(a_new_file_changes_no_attributes) {
  int watcher = OK(inotify_init1(IN_NONBLOCK));
  OK(chmod(".", 0777)), OK(inotify_add_watch(watcher, ".", IN_CREATE | IN_ATTRIB));
  // As another user, if that is allowed.
  (void)!seteuid(1);
  OK(open("file", O_CREAT | O_WRONLY, 04755)), OK(mkdir("directory", 0755));
  OK(seteuid(getuid())), OK(chmod("file", 0600));
  EQUAL(next_event(watcher).mask, IN_CREATE);
  EQUAL(next_event(watcher).mask, IN_CREATE | IN_ISDIR);
  EQUAL(next_event(watcher).mask, IN_ATTRIB);
}

TEST(inotify_reports_each_change_once) {
  int watcher = OK(inotify_init1(IN_NONBLOCK));
  OK(inotify_add_watch(watcher, ".", IN_CREATE | IN_MODIFY | IN_MOVE | IN_DELETE));
  file_with("a", "text");
  EQUAL(next_event(watcher).mask, IN_CREATE);
  EQUAL(next_event(watcher).mask, IN_MODIFY);
  OK(open("a", O_WRONLY | O_TRUNC));
  EQUAL(next_event(watcher).mask, IN_MODIFY);
  OK(rename("a", "b")), OK(unlink("b"));
  struct inotify_event from = next_event(watcher), to = next_event(watcher);
  CHECK(from.mask == IN_MOVED_FROM && to.mask == IN_MOVED_TO && from.cookie == to.cookie);
  EQUAL(next_event(watcher).mask, IN_DELETE);
  EQUAL(events_of(watcher, 50), 0);
}

TEST(limits_on_descriptors_and_size) {
  int fd = file_with("file", "");
  count_signal(SIGXFSZ, 0);
  OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){fd + 1, fd + 1}));
  FAILS(fcntl(fd, F_DUPFD, fd), EMFILE);
  OK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){2, RLIM_INFINITY}));
  long first = write(fd, "abc", 3), second = write(fd, "c", 1), error = errno;
  OK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){RLIM_INFINITY, RLIM_INFINITY}));
  CHECK(first == 2 && second == -1 && error == EFBIG && signals == 1);
}

TEST(a_directory_signals_its_changes) {
  OK(mkdir("watched", 0755));
  int fd = OK(open("watched", O_RDONLY));
  count_signal(SIGIO, 0);
  FAILS(fcntl(file_with("file", ""), F_NOTIFY, DN_CREATE), ENOTDIR);
  OK(fcntl(fd, F_NOTIFY, DN_CREATE));
  OK(mkdir("watched/a", 0755)), OK(mkdir("watched/b", 0755));
  EQUAL(signals, 1);
  OK(fcntl(fd, F_NOTIFY, DN_RENAME | DN_MULTISHOT));
  OK(rename("watched/a", "watched/c")), OK(rename("watched/c", "outside")), OK(rename("watched/b", "watched/d"));
  EQUAL(signals, 3);
  close(fd), OK(rename("watched/d", "watched/e"));
  EQUAL(signals, 3);
}

TEST(large_appends_are_not_torn) {
  enum { SIZE = 1 << 20, COUNT = 6, WRITERS = 3 };
  static char record[SIZE];
  int log = file_with("log", "");
  pid_t writers[WRITERS];
  for (int i = 0; i < WRITERS; i++) {
    writers[i] = CHILD({
      int fd = OK(open("log", O_WRONLY | O_APPEND));
      struct iovec halves[] = {{record, SIZE / 2}, {record, SIZE / 2}};
      memset(record, 'a' + i, SIZE);
      for (int n = 0; n < COUNT; n++) EQUAL(n % 2 ? write(fd, record, SIZE) : writev(fd, halves, 2), SIZE);
    });
  }
  for (int i = 0; i < WRITERS; i++) EQUAL(reap(writers[i]), 0);
  for (int n = 0; n < COUNT * WRITERS; n++) {
    EQUAL(read(log, record, SIZE), SIZE);
    CHECK(!memcmp(record, record + 1, SIZE - 1));
  }
}

TEST(an_open_file_knows_whether_it_was_created) {
  enum { CREATED_QUERY = 1028 };
  int is_new = fcntl(OK(open("file", O_CREAT | O_RDONLY, 0644)), CREATED_QUERY);
  if (is_new < 0) SKIP("this kernel has no F_CREATED_QUERY");
  CHECK(is_new == 1 && fcntl(OK(open("file", O_CREAT | O_RDONLY, 0644)), CREATED_QUERY) == 0);
}

TEST(files_in_memory_share_no_extents) {
  enum { CLONE = _IOW(0x94, 9, int) };
  int from = OK(memfd_create("from", 0)), to = OK(memfd_create("to", 0)), ends[2];
  OK(pipe(ends)), FAILS(ioctl(to, CLONE, from), EOPNOTSUPP), FAILS(ioctl(to, CLONE, ends[0]), EXDEV);
  FAILS(ioctl(ends[1], CLONE, ends[0]), EINVAL), FAILS(ioctl(to, CLONE, 999), EBADF);
}
