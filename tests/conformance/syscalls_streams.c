#include "syscalls.h"
#include <linux/aio_abi.h>
#include <sys/epoll.h>
#include <sys/uio.h>

static int ends[2];
static uint64_t no_signals;
static struct epoll_event event = {EPOLLIN, {.u64 = 7}};

// Leaves `SIGUSR1` pending, for a call that unblocks it.
static void hold_signal(void) { count_signal(SIGUSR1, SA_RESTART), block(SIGUSR1), raise(SIGUSR1); }

static void pipe_case(long number) {
  CALL(ends, 0), OK(write(ends[1], "hi", 2)), expect_read(ends[0], "hi"), FAILS(write(ends[0], "x", 1), EBADF), CHECK(!closes_on_exec(ends[0]));
  ERROR(EFAULT, BAD, 0), use_up_descriptors(), ERROR(EMFILE, ends, 0);
}
SYSCALL(pipe) { pipe_case(number); }
SYSCALL(pipe2) {
  CALL(ends, O_CLOEXEC | O_DIRECT), OK(write(ends[1], "a", 1)), OK(write(ends[1], "b", 1)), expect_read(ends[0], "a"), CHECK(closes_on_exec(ends[1]));
  ERROR(EINVAL, ends, 1), pipe_case(number);
}
static void counter_case(long number) {
  uint64_t count = 2;
  int fd = CALL(3, 0);
  OK(write(fd, &count, 8)), OK(read(fd, &count, 8)), EQUAL(count, 5), FAILS(read(fd, &count, 7), EINVAL), use_up_descriptors(), ERROR(EMFILE, 0, 0);
}
SYSCALL(eventfd) { counter_case(number); }
SYSCALL(eventfd2) {
  int fd = CALL(2, 1 | O_CLOEXEC);
  CHECK(read(fd, buffer, 8) == 8 && *buffer == 1 && closes_on_exec(fd)), ERROR(EINVAL, 0, 2), counter_case(number);
}
SYSCALL(poll) {
  struct pollfd all[] = {{pipe_end(0, ""), POLLIN}, {pipe_end(0, "x"), POLLIN | POLLOUT}, {CLOSED}, {-1, POLLIN}};
  GIVES(2, all, 4, -1), CHECK(!all[0].revents && all[1].revents == POLLIN && all[2].revents == POLLNVAL && !all[3].revents), GIVES(0, all, 1, 1);
  ERROR(EFAULT, BAD, 1, 0), interrupt_waits(), ERROR(EINTR, all, 1, -1), use_up_descriptors(), ERROR(EINVAL, all, 1, 0);
}
SYSCALL(ppoll) {
  struct timespec left = {0, 1000};
  GIVES(1, &(struct pollfd){pipe_end(1, ""), POLLOUT}, 1, NULL, NULL, 8L), GIVES(0, NULL, 0, &left, NULL, 8L), EQUAL(left.tv_nsec, 0);
  ERROR(EINVAL, NULL, 0, BAD_TIME, NULL, 8L), ERROR(EINVAL, NULL, 0, NOW, &no_signals, 4L), hold_signal(), ERROR(EINTR, NULL, 0, NULL, &no_signals, 8L), EQUAL(signals, 1);
}
// Zeros are no time in either call's unit.
static void select_case(long number) {
  int empty = pipe_end(0, ""), full = pipe_end(0, "x");
  uint64_t set = 1L << empty | 1L << full;
  GIVES(1, 64, &set, NULL, NULL, NULL, NULL), EQUAL(set, 1L << full), set = 1L << empty, GIVES(0, 64, &set, NULL, NULL, NOW, NULL), EQUAL(set, 0);
  close(full), set = 1L << full, ERROR(EBADF, 64, &set, NULL, NULL, NOW, NULL), ERROR(EINVAL, -1, NULL, NULL, NULL, NOW, NULL);
  ERROR(EINVAL, 0, NULL, NULL, NULL, &(struct timespec){-1}, NULL), ERROR(EFAULT, 1, BAD, NULL, NULL, NOW, NULL);
}
SYSCALL(select) { select_case(number), interrupt_waits(), ERROR(EINTR, 0, NULL, NULL, NULL, NULL); }
SYSCALL(pselect6) { select_case(number), hold_signal(), ERROR(EINTR, 0, NULL, NULL, NULL, NULL, (long[]){(long)&no_signals, 8}), EQUAL(signals, 1); }
SYSCALL(epoll_create) { EQUAL(epoll_wait(CALL(1), &event, 1, 0), 0), ERROR(EINVAL, 0), use_up_descriptors(), ERROR(EMFILE, 1); }
SYSCALL(epoll_create1) { CHECK(closes_on_exec(CALL(EPOLL_CLOEXEC))), ERROR(EINVAL, 1); }
SYSCALL(epoll_ctl) {
  int set = OK(epoll_create1(0)), outer = OK(epoll_create1(0)), full = pipe_end(0, "x");
  CALL(set, EPOLL_CTL_ADD, full, &(struct epoll_event){EPOLLOUT}), EQUAL(epoll_wait(set, &event, 1, 0), 0), ERROR(EEXIST, set, EPOLL_CTL_ADD, full, &event);
  CALL(set, EPOLL_CTL_MOD, full, &event), EQUAL(epoll_wait(set, &event, 1, 0), 1), CALL(set, EPOLL_CTL_DEL, full, NULL), EQUAL(epoll_wait(set, &event, 1, 0), 0);
  ERROR(ENOENT, set, EPOLL_CTL_MOD, full, &event), ERROR(EBADF, set, EPOLL_CTL_ADD, CLOSED, &event), ERROR(EPERM, set, EPOLL_CTL_ADD, plain(O_RDONLY), &event);
  ERROR(EINVAL, set, EPOLL_CTL_ADD, set, &event), ERROR(EINVAL, set, 9, full, &event), ERROR(EINVAL, pipe_end(0, ""), EPOLL_CTL_ADD, full, &event), ERROR(EFAULT, set, EPOLL_CTL_ADD, full, BAD);
  CALL(outer, EPOLL_CTL_ADD, set, &event), ERROR(ELOOP, set, EPOLL_CTL_ADD, outer, &event);
}
// Gives an empty set. `at_once` is the call's way to say that it must not wait.
static int wait_case(long number, long at_once) {
  int set = OK(epoll_create1(0));
  struct epoll_event found;
  GIVES(0, set, &found, 1, at_once, NULL, 8L), OK(epoll_ctl(set, EPOLL_CTL_ADD, pipe_end(0, "x"), &event));
  GIVES(1, set, &found, 1, at_once, NULL, 8L), CHECK(found.events == EPOLLIN && found.data.u64 == 7);
  ERROR(EINVAL, set, &found, 0, at_once, NULL, 8L), ERROR(EINVAL, plain(O_RDONLY), &found, 1, at_once, NULL, 8L);
  ERROR(EBADF, CLOSED, &found, 1, at_once, NULL, 8L), ERROR(EFAULT, set, BAD, 1, at_once, NULL, 8L);
  return OK(epoll_create1(0));
}
SYSCALL(epoll_wait) {
  int empty = wait_case(number, 0);
  interrupt_waits(), ERROR(EINTR, empty, &event, 1, -1);
}
SYSCALL(epoll_pwait) { hold_signal(), ERROR(EINTR, wait_case(number, 0), &event, 1, -1, &no_signals, 8L), EQUAL(signals, 1); }
SYSCALL(epoll_pwait2) {
  int empty = wait_case(number, (long)NOW);
  GIVES(0, empty, &event, 1, SOON, NULL, 8L), ERROR(EINVAL, empty, &event, 1, BAD_TIME, NULL, 8L), hold_signal(), ERROR(EINTR, empty, &event, 1, NULL, &no_signals, 8L);
}
SYSCALL(splice) {
  off_t offset = 3;
  OK(pipe(ends)), GIVES(2, plain(O_RDONLY), &offset, ends[1], NULL, 9L, 0), GIVES(2, ends[0], NULL, plain(O_WRONLY), NULL, 9L, 0), CHECK(offset == 5 && !strcmp(text_of("plain"), "lollo"));
  FD_ERRORS(fd, NULL, ends[1], NULL, 1L, 0);
  ERROR(EINVAL, plain(O_RDONLY), NULL, plain(O_WRONLY), NULL, 1L, 0), ERROR(EINVAL, ends[0], NULL, ends[1], NULL, 1L, 0), ERROR(EINVAL, ends[0], NULL, plain(O_WRONLY | O_APPEND), NULL, 1L, 0);
  ERROR(ESPIPE, ends[0], &offset, plain(O_WRONLY), NULL, 1L, 0), ERROR(EAGAIN, ends[0], NULL, plain(O_WRONLY), NULL, 1L, SPLICE_F_NONBLOCK);
}
SYSCALL(tee) {
  int source = pipe_end(0, "hi");
  OK(pipe(ends)), GIVES(2, source, ends[1], 9L, 0), expect_read(ends[0], "hi"), expect_read(source, "hi");
  ERROR(EAGAIN, source, ends[1], 9L, SPLICE_F_NONBLOCK), ERROR(EINVAL, plain(O_RDONLY), ends[1], 1L, 0), ERROR(EINVAL, ends[0], ends[1], 1L, 0), ERROR(EBADF, CLOSED, ends[1], 1L, 0);
}
SYSCALL(vmsplice) {
  struct iovec room = {buffer, 9};
  OK(pipe(ends)), GIVES(2, ends[1], &(struct iovec){"hi", 2}, 1L, 0), GIVES(2, ends[0], &room, 1L, 0), CHECK(!strcmp(buffer, "hi"));
  ERROR(EAGAIN, ends[0], &room, 1L, SPLICE_F_NONBLOCK), ERROR(EBADF, plain(O_WRONLY), &room, 1L, 0), ERROR(EINVAL, ends[1], buffer, 1025L, 0);
}

static aio_context_t context;
static struct io_event done;
static struct iocb request;
static struct iocb *requests[] = {&request};
static void set_up(void) { OK(syscall(SYS_io_setup, 1, &context)); }
static void *prepare(int operation, int fd) {
  request = (struct iocb){7, .aio_lio_opcode = operation, .aio_fildes = fd, .aio_buf = operation == IOCB_CMD_POLL ? POLLIN : (long)buffer};
  return request.aio_nbytes = operation == IOCB_CMD_POLL ? 0 : 9, requests;
}
static void events_case(long number) {
  set_up(), GIVES(0, context, 1L, 1L, &done, SOON, NULL), OK(syscall(SYS_io_submit, context, 1L, prepare(IOCB_CMD_PREAD, plain(O_RDONLY))));
  GIVES(1, context, 1L, 1L, &done, NULL, NULL), CHECK(done.data == 7 && done.res == 5);
  ERROR(EINVAL, 0L, 1L, 1L, &done, NOW, NULL), ERROR(EINVAL, context, 2L, 1L, &done, NOW, NULL), ERROR(EFAULT, context, 1L, 1L, &done, BAD, NULL);
}
SYSCALL(io_setup) {
  ERROR(EINVAL, 0, &context), ERROR(EFAULT, 1, BAD), ERROR(EAGAIN, 1 << 21, &context), CALL(1, &context), CHECK(context), ERROR(EINVAL, 1, &context);
}
SYSCALL(io_destroy) { set_up(), CALL(context), ERROR(EINVAL, context); }
SYSCALL(io_submit) {
  set_up(), GIVES(1, context, 1L, prepare(IOCB_CMD_PREAD, plain(O_RDONLY))), OK(syscall(SYS_io_getevents, context, 1L, 1L, &done, NULL)), CHECK(!strcmp(buffer, "hello"));
  ERROR(EINVAL, 0L, 1L, requests), ERROR(EINVAL, context, -1L, requests), ERROR(EFAULT, context, 1L, BAD), ERROR(EINVAL, context, 1L, prepare(99, plain(O_RDONLY)));
  ERROR(EBADF, context, 1L, prepare(IOCB_CMD_PWRITE, plain(O_RDONLY)));
}
SYSCALL(io_cancel) {
  set_up(), ERROR(EINVAL, context, &request, &done), OK(syscall(SYS_io_submit, context, 1L, prepare(IOCB_CMD_POLL, pipe_end(0, ""))));
  ERROR(EINPROGRESS, context, &request, &done), EQUAL(syscall(SYS_io_getevents, context, 1L, 1L, &done, NULL), 1), ERROR(EFAULT, context, BAD, &done);
}
SYSCALL(io_getevents) { events_case(number), interrupt_waits(), ERROR(EINTR, context, 1L, 1L, &done, NULL); }
SYSCALL(io_pgetevents) { events_case(number), hold_signal(), ERROR(EINTR, context, 1L, 1L, &done, NULL, (long[]){(long)&no_signals, 8}), EQUAL(signals, 1); }
