#include "syscalls.h"
#include <sys/uio.h>

#define HALVES (struct iovec[]){{buffer, 2}, {buffer + 8, 2}}
#define WORDS (struct iovec[]){{"ab", 2}, {"cd", 2}}
#define HOLDS(text) CHECK(!strcmp(text_of("plain"), text))

// The errors of a call that takes a descriptor, an array of vectors and their count, and perhaps an offset.
static void vector_errors(long number, int right, int wrong) {
  FD_ERRORS(fd, HALVES, 2, 0L, 0L, 0);
  ERROR(EBADF, plain(wrong), HALVES, 2, 0L, 0L, 0), ERROR(EFAULT, plain(right), BAD, 1, 0L, 0L, 0);
  ERROR(EFAULT, plain(right), &(struct iovec){BAD, 1}, 1, 0L, 0L, 0), ERROR(EINVAL, plain(right), buffer, 1025, 0L, 0L, 0);
  ERROR(EINVAL, plain(right), &(struct iovec){buffer, -1}, 1, 0L, 0L, 0);
}
static void limit_size(void) { signal(SIGXFSZ, SIG_IGN), OK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){5, 5})); }

SYSCALL(read) {
  int file = plain(O_RDONLY), empty = pipe_end(0, "");
  GIVES(2, file, buffer, 2), GIVES(3, file, buffer + 2, 9), GIVES(0, file, buffer, 9), CHECK(!strcmp(buffer, "hello"));
  FD_ERRORS(fd, buffer, 1);
  ERROR(EBADF, plain(O_WRONLY), buffer, 1), ERROR(EFAULT, plain(O_RDONLY), BAD, 1), ERROR(EISDIR, open(".", O_RDONLY), buffer, 1);
  interrupt_waits(), ERROR(EINTR, empty, buffer, 1), fcntl(empty, F_SETFL, O_NONBLOCK), ERROR(EAGAIN, empty, buffer, 1);
}
SYSCALL(pread64) {
  int file = plain(O_RDONLY);
  GIVES(2, file, buffer, 9, 3L), GIVES(0, file, buffer, 9, 99L), CHECK(!strcmp(buffer, "lo")), expect_read(file, "hello");
  FD_ERRORS(fd, buffer, 1, 0L);
  ERROR(EINVAL, file, buffer, 1, -1L), ERROR(ESPIPE, pipe_end(0, "x"), buffer, 1, 0L), ERROR(EFAULT, file, BAD, 1, 0L);
}
SYSCALL(readv) {
  GIVES(4, plain(O_RDONLY), HALVES, 2), CHECK(!strcmp(buffer, "he") && !strcmp(buffer + 8, "ll")), GIVES(0, plain(O_RDONLY), NULL, 0);
  vector_errors(number, O_RDONLY, O_WRONLY), ERROR(EISDIR, open(".", O_RDONLY), HALVES, 2);
}
SYSCALL(preadv) {
  GIVES(3, plain(O_RDONLY), HALVES, 2, 2L, 0L), CHECK(!strcmp(buffer, "ll") && !strcmp(buffer + 8, "o"));
  vector_errors(number, O_RDONLY, O_WRONLY), ERROR(EINVAL, plain(O_RDONLY), HALVES, 2, -1L, 0L), ERROR(ESPIPE, pipe_end(0, "x"), HALVES, 2, 0L, 0L);
}
SYSCALL(preadv2) {
  int file = plain(O_RDONLY);
  GIVES(1, file, HALVES, 2, 4L, 0L, 0), GIVES(4, file, HALVES, 2, -1L, 0L, 0), expect_read(file, "o");
  vector_errors(number, O_RDONLY, O_WRONLY), ERROR(EOPNOTSUPP, file, HALVES, 2, 0L, 0L, BAD_FLAG), ERROR(EINVAL, file, HALVES, 2, -2L, 0L, 0);
}
SYSCALL(write) {
  int ends[2];
  GIVES(1, plain(O_WRONLY), "j", 1), GIVES(1, plain(O_WRONLY | O_APPEND), "!", 1), HOLDS("jello!");
  FD_ERRORS(fd, "x", 1);
  ERROR(EBADF, plain(O_RDONLY), "x", 1), ERROR(EFAULT, plain(O_WRONLY), BAD, 1), ERROR(ENOSPC, open("/dev/full", O_WRONLY), "x", 1);
  OK(pipe2(ends, O_NONBLOCK));
  while (RAW(ends[1], buffer, PAGE) > 0) {}
  ERROR(EAGAIN, ends[1], "x", 1), count_signal(SIGPIPE, 0), close(ends[0]), ERROR(EPIPE, ends[1], "x", 1), EQUAL(signals, 1);
  limit_size(), GIVES(5, plain(O_WRONLY), buffer, 9), ERROR(EFBIG, plain(O_WRONLY | O_APPEND), "x", 1);
}
SYSCALL(pwrite64) {
  int file = plain(O_RDWR);
  GIVES(2, file, "p!", 2, 3L), expect_read(file, "help!"), GIVES(1, plain(O_WRONLY | O_APPEND), "?", 1, 0L), HOLDS("help!?");
  FD_ERRORS(fd, "x", 1, 0L);
  ERROR(EINVAL, file, "x", 1, -1L), ERROR(ESPIPE, pipe_end(1, ""), "x", 1, 0L), limit_size(), ERROR(EFBIG, file, "x", 1, 5L);
}
SYSCALL(writev) { GIVES(4, plain(O_WRONLY), WORDS, 2), HOLDS("abcdo"), vector_errors(number, O_WRONLY, O_RDONLY); }
SYSCALL(pwritev) {
  GIVES(4, plain(O_WRONLY), WORDS, 2, 4L, 0L), HOLDS("hellabcd");
  vector_errors(number, O_WRONLY, O_RDONLY), ERROR(EINVAL, plain(O_WRONLY), WORDS, 2, -1L, 0L), ERROR(ESPIPE, pipe_end(1, ""), WORDS, 2, 0L, 0L);
}
SYSCALL(pwritev2) {
  GIVES(2, plain(O_WRONLY), WORDS, 1, 0L, 0L, RWF_APPEND), GIVES(4, plain(O_WRONLY), WORDS, 2, -1L, 0L, RWF_DSYNC), HOLDS("abcdoab");
  vector_errors(number, O_WRONLY, O_RDONLY), ERROR(EOPNOTSUPP, plain(O_WRONLY), WORDS, 2, 0L, 0L, BAD_FLAG);
}
SYSCALL(lseek) {
  int file = plain(O_RDONLY);
  GIVES(99, file, 99L, SEEK_SET), GIVES(3, file, -2L, SEEK_END), GIVES(4, file, 1L, SEEK_CUR), expect_read(file, "o");
  GIVES(1, file, 1L, SEEK_DATA), GIVES(5, file, 1L, SEEK_HOLE);
  FD_ERRORS(fd, 0L, SEEK_SET);
  ERROR(EINVAL, file, -1L, SEEK_SET), ERROR(EINVAL, file, 0L, 9), ERROR(ENXIO, file, 5L, SEEK_DATA), ERROR(ESPIPE, pipe_end(0, ""), 0L, SEEK_SET);
}
SYSCALL(sendfile) {
  int from = plain(O_RDONLY), to = file_with("copy", "");
  off_t offset = 3;
  GIVES(2, to, from, &offset, 9), GIVES(5, to, from, NULL, 9), CHECK(offset == 5 && !strcmp(text_of("copy"), "lohello"));
  FD_ERRORS(fd, from, NULL, 1);
  ERROR(EBADF, to, plain(O_WRONLY), NULL, 1), ERROR(EBADF, from, from, NULL, 1), ERROR(EFAULT, to, from, BAD, 1);
  ERROR(EINVAL, plain(O_WRONLY | O_APPEND), from, NULL, 1), ERROR(EINVAL, to, from, &(off_t){-1}, 1), ERROR(ESPIPE, to, pipe_end(0, "x"), &offset, 1);
}
SYSCALL(copy_file_range) {
  int from = plain(O_RDWR), to = file_with("copy", "<");
  off_t offset = 1;
  GIVES(4, from, &offset, to, NULL, 9, 0), GIVES(0, from, &offset, to, NULL, 9, 0), CHECK(offset == 5 && !strcmp(text_of("copy"), "<ello"));
  FD_ERRORS(fd, NULL, to, NULL, 1, 0);
  ERROR(EBADF, from, NULL, plain(O_WRONLY | O_APPEND), NULL, 1, 0), ERROR(EINVAL, from, NULL, to, NULL, 1, 1);
  ERROR(EINVAL, from, NULL, from, &(off_t){1}, 3, 0), ERROR(EINVAL, pipe_end(0, "x"), NULL, to, NULL, 1, 0);
  ERROR(EISDIR, open(".", O_RDONLY), NULL, to, NULL, 1, 0), limit_size(), ERROR(EFBIG, from, NULL, to, NULL, 1, 0);
}
SYSCALL(truncate) {
  CALL("plain", 2L), HOLDS("he"), CALL("plain", 4L), CHECK(!memcmp(text_of("plain"), "he\0\0", 4) && status_of("plain").st_size == 4);
  PATH_ERRORS(path, 0L);
  ERROR(EISDIR, ".", 0L), ERROR(EINVAL, "plain", -1L), limit_size(), ERROR(EFBIG, "plain", 6L);
  OK(chmod("plain", 0400)), ERROR(EACCES, "plain", 0L);
}
SYSCALL(ftruncate) {
  CALL(plain(O_WRONLY), 4L), HOLDS("hell");
  FD_ERRORS(fd, 0L);
  ERROR(EINVAL, plain(O_RDONLY), 0L), ERROR(EINVAL, plain(O_WRONLY), -1L), ERROR(EINVAL, pipe_end(1, ""), 0L);
  limit_size(), ERROR(EFBIG, plain(O_WRONLY), 6L);
}
SYSCALL(fallocate) {
  int memory = OK(memfd_create("", 0));
  OK(write(memory, "abc", 3)), CALL(memory, FALLOC_FL_KEEP_SIZE, 0L, 99L), EQUAL(lseek(memory, 0, SEEK_END), 3);
  CALL(memory, 0, 5L, 5L), CALL(memory, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 1L, 1L);
  CHECK(pread(memory, buffer, 99, 0) == 10 && !memcmp(buffer, "a\0c", 3));
  FD_ERRORS(fd, 0, 0L, 1L);
  ERROR(EBADF, plain(O_RDONLY), 0, 0L, 1L), ERROR(EINVAL, memory, 0, -1L, 1L), ERROR(EINVAL, memory, 0, 0L, 0L);
  ERROR(EOPNOTSUPP, memory, FALLOC_FL_PUNCH_HOLE, 0L, 1L), ERROR(ESPIPE, pipe_end(1, ""), 0, 0L, 1L), ERROR(EFBIG, memory, 0, INT64_MAX, 9L);
}
static void sync_case(long number) {
  CALL(plain(O_WRONLY)), CALL(open(".", O_RDONLY)), ERROR(EINVAL, pipe_end(1, ""));
  FD_ERRORS(fd);
}
SYSCALL(fsync) { sync_case(number); }
SYSCALL(fdatasync) { sync_case(number); }
SYSCALL(sync_file_range) {
  CALL(plain(O_WRONLY), 0L, 0L, SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER);
  FD_ERRORS(fd, 0L, 0L, 0);
  ERROR(EINVAL, plain(O_WRONLY), -1L, 0L, 0), ERROR(EINVAL, plain(O_WRONLY), 0L, 0L, 8), ERROR(ESPIPE, pipe_end(1, ""), 0L, 0L, 0);
}
SYSCALL(sync) { GIVES(0), HOLDS("hello"); }
SYSCALL(syncfs) {
  GIVES(0, memfd_create("", 0));
  FD_ERRORS(fd);
}
SYSCALL(fadvise64) {
  for (int advice = POSIX_FADV_NORMAL; advice <= POSIX_FADV_NOREUSE; advice++) CALL(plain(O_RDONLY), 0L, 0L, advice), HOLDS("hello");
  FD_ERRORS(fd, 0L, 0L, 0);
  ERROR(EINVAL, plain(O_RDONLY), 0L, 0L, 99), ERROR(EINVAL, plain(O_RDONLY), 0L, -1L, 0), ERROR(ESPIPE, pipe_end(0, ""), 0L, 0L, 0);
}
SYSCALL(readahead) {
  int file = plain(O_RDONLY);
  CALL(file, 0L, 5L), expect_read(file, "hello");
  FD_ERRORS(fd, 0L, 1L);
  ERROR(EBADF, plain(O_WRONLY), 0L, 1L), ERROR(EINVAL, pipe_end(0, ""), 0L, 1L);
}
SYSCALL(cachestat) {
  uint64_t all[2] = {0}, counts[5];
  int memory = OK(memfd_create("", 0));
  CALL(memory, all, counts, 0), EQUAL(*counts, 0), OK(write(memory, buffer, PAGE + 1)), CALL(memory, all, counts, 0), EQUAL(*counts, 2);
  FD_ERRORS(fd, all, counts, 0);
  ERROR(EFAULT, memory, BAD, counts, 0), ERROR(EFAULT, memory, all, BAD, 0), ERROR(EINVAL, memory, all, counts, 1);
}
