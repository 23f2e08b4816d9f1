#include "syscalls.h"
#include <mqueue.h>
#include <sys/msg.h>
#include <sys/sem.h>
#include <sys/shm.h>

enum { KEY = 77, NO_ID = 0x7fff0000 };
static struct { long type; char text[8]; } message = {2, "hello"};

// An IPC namespace of its own, so that nothing is left behind, and no capability in it.
static void set_up(void) { enter_user_namespace(CLONE_NEWIPC), set_up_case(); }
static int new_queue(int mode) { return OK(msgget(IPC_PRIVATE, mode)); }
static int new_set(int mode) { return OK(semget(IPC_PRIVATE, 2, mode)); }
static int new_segment(int mode) { return OK(shmget(IPC_PRIVATE, 5, mode)); }

SYSCALL(msgget) {
  set_up(), ERROR(ENOENT, KEY, 0), GIVES(CALL(KEY, IPC_CREAT | 0400), KEY, 0400), CHECK(CALL(IPC_PRIVATE, 0) != CALL(IPC_PRIVATE, 0));
  ERROR(EEXIST, KEY, IPC_CREAT | IPC_EXCL), ERROR(EACCES, KEY, 0200);
}
SYSCALL(msgsnd) {
  set_up();
  int queue = new_queue(0600);
  CALL(queue, &message, 5L, 0), CHECK(msgrcv(queue, buffer, 9, 0, 0) == 5 && !memcmp(buffer, &message, sizeof message));
  ERROR(EINVAL, NO_ID, &message, 1L, 0), ERROR(EINVAL, queue, &(long){0}, 0L, 0), ERROR(EINVAL, queue, buffer, 8193L, 0), ERROR(EFAULT, queue, BAD, 1L, 0), ERROR(EACCES, new_queue(0400), &message, 1L, 0);
  CALL(queue, buffer, 8192L, 0), CALL(queue, buffer, 8192L, 0), ERROR(EAGAIN, queue, &message, 1L, IPC_NOWAIT), interrupt_waits(), ERROR(EINTR, queue, &message, 1L, 0);
}
SYSCALL(msgrcv) {
  set_up();
  int queue = new_queue(0600);
  for (message.type = 3; message.type > 0; message.type--) OK(msgsnd(queue, &message, 5, 0));
  ERROR(E2BIG, queue, &message, 1L, 0L, 0), GIVES(1, queue, &message, 1L, -2L, MSG_NOERROR), EQUAL(message.type, 1), GIVES(5, queue, &message, 8L, 3L, MSG_EXCEPT), EQUAL(message.type, 2);
  ERROR(ENOMSG, queue, &message, 8L, 2L, IPC_NOWAIT), ERROR(EINVAL, NO_ID, &message, 8L, 0L, 0), ERROR(EINVAL, queue, &message, -1L, 0L, 0), ERROR(EACCES, new_queue(0200), &message, 8L, 0L, 0);
  pid_t child = CHILD(ERROR(EIDRM, queue, &message, 8L, 9L, 0));
  await_state(child, 'S'), OK(msgctl(queue, IPC_RMID, 0)), EQUAL(reap(child), 0);
}
SYSCALL(msgctl) {
  struct msqid_ds status;
  set_up();
  int queue = new_queue(0600);
  OK(msgsnd(queue, &message, 5, 0)), CALL(queue, IPC_STAT, &status), CHECK(status.msg_qnum == 1 && status.msg_cbytes == 5 && status.msg_lspid == getpid());
  ERROR(EINVAL, queue, 99, &status), ERROR(EFAULT, queue, IPC_STAT, BAD), status.msg_qbytes++, ERROR(EPERM, queue, IPC_SET, &status);
  status.msg_qbytes--, status.msg_perm.mode = 0, CALL(queue, IPC_SET, &status), ERROR(EACCES, queue, IPC_STAT, &status), CALL(queue, IPC_RMID, NULL), ERROR(EINVAL, queue, IPC_STAT, &status);
}
SYSCALL(semget) {
  set_up(), ERROR(ENOENT, KEY, 1, 0), GIVES(CALL(KEY, 2, IPC_CREAT | 0400), KEY, 0, 0400);
  ERROR(EEXIST, KEY, 2, IPC_CREAT | IPC_EXCL), ERROR(EACCES, KEY, 2, 0200), ERROR(EINVAL, KEY, 3, 0), ERROR(EINVAL, IPC_PRIVATE, 0, 0), ERROR(EINVAL, IPC_PRIVATE, 32001, 0);
}
static int operation_case(long number) {
  set_up();
  int set = new_set(0600);
  struct sembuf both[] = {{0, 2}, {1, -1, IPC_NOWAIT}};
  ERROR(EAGAIN, set, both, 2, NULL), CALL(set, both, 1, NULL), EQUAL(reap(CHILD(CALL(set, &(struct sembuf){0, -1, SEM_UNDO}, 1, NULL))), 0), EQUAL(semctl(set, 0, GETVAL), 2);
  ERROR(EFBIG, set, &(struct sembuf){2, 1}, 1, NULL), ERROR(ERANGE, set, &(struct sembuf){0, 32767}, 1, NULL), ERROR(E2BIG, set, buffer, 501, NULL), ERROR(EINVAL, set, both, 0, NULL);
  ERROR(EINVAL, NO_ID, both, 1, NULL), ERROR(EFAULT, set, BAD, 1, NULL), ERROR(EACCES, new_set(0400), both, 1, NULL);
  return set;
}
SYSCALL(semop) {
  int set = operation_case(number);
  interrupt_waits(), ERROR(EINTR, set, &(struct sembuf){0, 0}, 1);
}
SYSCALL(semtimedop) {
  int set = operation_case(number);
  ERROR(EAGAIN, set, &(struct sembuf){0, 0}, 1, SOON), ERROR(EINVAL, set, &(struct sembuf){0, 0}, 1, BAD_TIME);
}
SYSCALL(semctl) {
  struct semid_ds status;
  unsigned short values[] = {3, 4};
  set_up();
  int set = new_set(0600);
  CALL(set, 0, SETALL, values), CALL(set, 0, SETVAL, 5), GIVES(4, set, 1, GETVAL), CALL(set, 0, GETALL, values), EQUAL(*values, 5), GIVES(getpid(), set, 0, GETPID), GIVES(0, set, 0, GETNCNT);
  CALL(set, 0, IPC_STAT, &status), EQUAL(status.sem_nsems, 2), ERROR(ERANGE, set, 0, SETVAL, 32768), ERROR(EINVAL, set, 2, GETVAL), ERROR(EINVAL, set, 0, 99), ERROR(EFAULT, set, 0, GETALL, BAD);
  ERROR(EACCES, new_set(0200), 0, GETVAL), CALL(set, 0, IPC_RMID), ERROR(EINVAL, set, 0, GETVAL);
}
SYSCALL(shmget) {
  set_up(), ERROR(ENOENT, KEY, 1L, 0), GIVES(CALL(KEY, 5L, IPC_CREAT | 0400), KEY, 0L, 0400);
  ERROR(EEXIST, KEY, 5L, IPC_CREAT | IPC_EXCL), ERROR(EACCES, KEY, 5L, 0200), ERROR(EINVAL, KEY, 6L, 0), ERROR(EINVAL, IPC_PRIVATE, 0L, 0);
}
SYSCALL(shmat) {
  set_up();
  int segment = new_segment(0600);
  char *first = (char *)CALL(segment, NULL, 0), *second = (char *)CALL(segment, NULL, SHM_RDONLY);
  *first = 7, EQUAL(*second, 7), FAILS(mprotect(second, 1, READ_WRITE), EACCES), GIVES(second, segment, second + 1, SHM_RND | SHM_REMAP);
  ERROR(EINVAL, segment, first, 0), ERROR(EINVAL, segment, first + 1, SHM_REMAP), ERROR(EINVAL, NO_ID, NULL, 0), ERROR(EACCES, new_segment(0400), NULL, 0);
}
SYSCALL(shmdt) {
  set_up();
  char *attached = OK(shmat(new_segment(0600), 0, 0));
  ERROR(EINVAL, attached + 1), CALL(attached), FAILS(msync(attached, 1, 0), ENOMEM), ERROR(EINVAL, attached), ERROR(EINVAL, new_pages(1));
}
SYSCALL(shmctl) {
  struct shmid_ds status;
  set_up();
  int segment = new_segment(0600);
  char *attached = OK(shmat(segment, 0, 0));
  CALL(segment, IPC_RMID, NULL), CALL(segment, IPC_STAT, &status), CHECK(status.shm_segsz == 5 && status.shm_nattch == 1 && status.shm_perm.mode == (SHM_DEST | 0600));
  ERROR(EINVAL, segment, 99, &status), ERROR(EFAULT, segment, IPC_STAT, BAD), ERROR(EACCES, new_segment(0), IPC_STAT, &status), OK(shmdt(attached)), ERROR(EINVAL, segment, IPC_STAT, &status);
}

static struct mq_attr small = {.mq_maxmsg = 2, .mq_msgsize = 8};
static int queue_with(int flags) { return OK(mq_open("/queue", O_CREAT | flags, 0600, &small)); }
SYSCALL(mq_open) {
  set_up(), ERROR(ENOENT, "queue", O_RDONLY, 0, NULL), CHECK(closes_on_exec(CALL("queue", O_CREAT | O_RDWR, 0400, &small))), CALL("queue", O_RDONLY, 0, NULL);
  ERROR(EEXIST, "queue", O_CREAT | O_EXCL, 0, NULL), ERROR(EACCES, "queue", O_WRONLY, 0, NULL), ERROR(EACCES, "a/b", O_CREAT, 0, NULL);
  ERROR(EINVAL, "other", O_CREAT, 0, &(struct mq_attr){.mq_maxmsg = 0, .mq_msgsize = 1}), ERROR(ENAMETOOLONG, bad_path(3), O_CREAT, 0, NULL);
}
SYSCALL(mq_unlink) {
  set_up();
  int queue = queue_with(O_RDWR);
  CALL("queue"), FAILS(mq_open("/queue", O_RDONLY), ENOENT), OK(mq_send(queue, "x", 1, 0)), ERROR(ENOENT, "queue"), ERROR(EFAULT, BAD);
}
SYSCALL(mq_timedsend) {
  set_up();
  int queue = queue_with(O_RDWR);
  ERROR(EMSGSIZE, queue, buffer, 9L, 0, NULL), ERROR(EINVAL, queue, "x", 1L, 32768, NULL), ERROR(EBADF, queue_with(O_RDONLY), "x", 1L, 0, NULL), ERROR(EBADF, plain(O_RDWR), "x", 1L, 0, NULL);
  CALL(queue, "low", 3L, 1, NULL), CALL(queue, "high", 4L, 2, NULL), ERROR(ETIMEDOUT, queue, "x", 1L, 0, NOW), ERROR(EINVAL, queue, "x", 1L, 0, BAD_TIME);
  ERROR(EAGAIN, queue_with(O_WRONLY | O_NONBLOCK), "x", 1L, 0, NULL), EQUAL(mq_receive(queue, buffer, 8, 0), 4);
}
SYSCALL(mq_timedreceive) {
  set_up();
  int queue = queue_with(O_RDWR), priority;
  OK(mq_send(queue, "hi", 2, 7)), ERROR(EMSGSIZE, queue, buffer, 7L, NULL, NULL), GIVES(2, queue, buffer, 8L, &priority, NULL), CHECK(priority == 7 && !strcmp(buffer, "hi"));
  ERROR(ETIMEDOUT, queue, buffer, 8L, NULL, NOW), ERROR(EAGAIN, queue_with(O_NONBLOCK), buffer, 8L, NULL, NULL), ERROR(EBADF, queue_with(O_WRONLY), buffer, 8L, NULL, NULL);
  interrupt_waits(), ERROR(EINTR, queue, buffer, 8L, NULL, NULL);
}
SYSCALL(mq_notify) {
  set_up();
  int queue = queue_with(O_RDWR);
  struct sigevent event = {{0}, SIGUSR1, SIGEV_SIGNAL};
  count_signal(SIGUSR1, 0), CALL(queue, &event), ERROR(EBUSY, queue, &event), OK(mq_send(queue, "x", 1, 0)), EQUAL(signals, 1), CALL(queue, &event), CALL(queue, NULL);
  ERROR(EBADF, CLOSED, &event), event.sigev_signo = 99, ERROR(EINVAL, queue, &event);
}
SYSCALL(mq_getsetattr) {
  struct mq_attr old;
  set_up();
  int queue = queue_with(O_RDWR);
  OK(mq_send(queue, "x", 1, 0)), CALL(queue, &(struct mq_attr){O_NONBLOCK}, &old), CHECK(!old.mq_flags && old.mq_curmsgs == 1 && old.mq_msgsize == 8);
  CALL(queue, NULL, &old), EQUAL(old.mq_flags, O_NONBLOCK), ERROR(EINVAL, queue, &(struct mq_attr){1}, NULL), ERROR(EBADF, plain(O_RDONLY), NULL, &old);
}
