#include "check.h"
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/msg.h>
#include <sys/sem.h>

TEST(a_pipe_fills_hangs_up_and_breaks) {
  static char block[1 << 17];
  int ends[2], others[2];
  OK(pipe2(ends, O_NONBLOCK)), OK(pipe(others)), count_signal(SIGPIPE, 0);
  EQUAL(write(ends[1], block, sizeof block), fcntl(ends[1], F_GETPIPE_SZ));
  FAILS(write(ends[1], block, 1), EAGAIN);
  close(ends[1]), close(others[0]);
  EQUAL(events_of(ends[0], 0), POLLIN | POLLHUP);
  FAILS(write(others[1], block, 1), EPIPE);
  EQUAL(signals, 1);
}

TEST(opening_a_fifo_waits_for_the_other_end) {
  OK(mkfifo("fifo", 0600));
  FAILS(open("fifo", O_WRONLY | O_NONBLOCK), ENXIO);
  CHILD(write(open("fifo", O_WRONLY), "hello", 5));
  expect_read(OK(open("fifo", O_RDONLY)), "hello");
}

TEST(poll_writes_only_the_results) {
  struct pollfd entries[] = {{OK(eventfd(1, 0)), POLLIN | POLLPRI}, {-1, POLLIN, 7}, {999, 0}};
  EQUAL(poll(entries, 3, -1), 2);
  CHECK(entries[0].events == (POLLIN | POLLPRI) && entries[0].revents == POLLIN);
  CHECK(entries[1].revents == 0 && entries[2].revents == POLLNVAL);
}

TEST(epoll_reports_edges_once_and_forgets_closed_files) {
  struct epoll_event event = {EPOLLIN | EPOLLET, {.u64 = 77}};
  int poller = OK(epoll_create1(0)), counter = OK(eventfd(1, 0));
  OK(epoll_ctl(poller, EPOLL_CTL_ADD, counter, &event));
  FAILS(epoll_ctl(poller, EPOLL_CTL_ADD, file_with("file", ""), &event), EPERM);
  CHECK(epoll_wait(poller, &event, 1, 0) == 1 && event.data.u64 == 77);
  EQUAL(epoll_wait(poller, &event, 1, 0), 0);
  OK(eventfd_write(counter, 1));
  EQUAL(events_of(poller, 0), POLLIN);
  close(counter);
  EQUAL(epoll_wait(poller, &event, 1, 0), 0);
}

TEST(messages_are_chosen_by_type) {
  struct { long type; char text[8]; } message = {2, "two"};
  int id = OK(msgget(IPC_PRIVATE, 0600));
  OK(msgsnd(id, &message, 4, 0)), message.type = 1, OK(msgsnd(id, &message, 1, 0));
  EQUAL(msgrcv(id, &message, 8, -2, 0), 1);
  FAILS(msgrcv(id, &message, 2, 0, 0), E2BIG);
  OK(msgctl(id, IPC_RMID, 0));
}

TEST(a_semaphore_is_undone_when_its_process_ends) {
  int id = OK(semget(IPC_PRIVATE, 1, 0600));
  EQUAL(reap(CHILD(OK(semop(id, &(struct sembuf){0, 3, SEM_UNDO}, 1)), EQUAL(semctl(id, 0, GETVAL), 3))), 0);
  EQUAL(semctl(id, 0, GETVAL), 0);
  OK(semctl(id, 0, IPC_RMID));
}

// The user is one that no other process has, since the limit is on all of a user's pipes.
TEST(a_users_pipes_are_small_once_they_reach_the_limit) {
  int ends[2], last, count = 0, most = atoi(text_of("/proc/sys/fs/pipe-user-pages-soft")) / 256;
  if (geteuid()) SKIP("it needs root");
  if (!most || most > 1000) SKIP("the limit is out of reach");
  OK(setuid(1000000 + getpid()));
  while (OK(pipe(ends)), fcntl(ends[0], F_SETPIPE_SZ, 256 * PAGE) > 0) last = ends[0], close(ends[1]), CHECK(++count <= most);
  EQUAL(errno, EPERM), EQUAL(count, most), EQUAL(fcntl(ends[0], F_GETPIPE_SZ), 2 * PAGE);
  close(last), OK(pipe(ends)), EQUAL(fcntl(ends[0], F_GETPIPE_SZ), 16 * PAGE);
}
