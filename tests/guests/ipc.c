// System V IPC, POSIX message queues and asynchronous I/O.
#include "check.h"
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <mqueue.h>
#include <poll.h>
#include <semaphore.h>
#include <signal.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/msg.h>
#include <sys/sem.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/wait.h>

static void reap(void) {
    int status;
    CHECK(wait(&status) > 0 && status == 0);
}

static void messages(void) {
    struct { long type; char text[8]; } message;
    int id = msgget(IPC_PRIVATE, 0600);
    for (long type = 3; type > 0; type--) {
        message.type = type;
        CHECK(msgsnd(id, &message, type, 0) == 0);
    }
    FAILS(msgrcv(id, &message, 2, 0, 0), E2BIG);
    CHECK(msgrcv(id, &message, 8, -2, 0) == 1 && message.type == 1);
    CHECK(msgrcv(id, &message, 8, 3, MSG_EXCEPT) == 2);
    FAILS(msgrcv(id, &message, 8, 7, IPC_NOWAIT), ENOMSG);
    CHECK(msgctl(id, IPC_RMID, 0) == 0);
    FAILS(msgsnd(id, &message, 1, 0), EINVAL);
}

static void semaphores(void) {
    int id = semget(IPC_PRIVATE, 2, 0600);
    struct sembuf both[] = {{0, 1, 0}, {1, -1, IPC_NOWAIT}};
    FAILS(semop(id, both, 2), EAGAIN);
    CHECK(semctl(id, 0, GETVAL) == 0);
    if (!fork()) {
        CHECK(semop(id, &(struct sembuf){0, -1, SEM_UNDO}, 1) == 0);
        FAILS(semop(id, &(struct sembuf){1, -1, 0}, 1), EIDRM);
        _exit(0);
    }
    while (semctl(id, 0, GETNCNT) == 0) usleep(1000);
    // The waiter has its unit before anyone else can look.
    CHECK(semop(id, both, 1) == 0 && semctl(id, 0, GETVAL) == 0);
    if (!fork()) _exit(semop(id, &(struct sembuf){0, 5, SEM_UNDO}, 1));
    reap();
    CHECK(semctl(id, 0, GETVAL) == 0);
    while (semctl(id, 1, GETNCNT) == 0) usleep(1000);
    CHECK(semctl(id, 0, IPC_RMID) == 0);
    reap();
}

static void segments(void) {
    struct shmid_ds status;
    int id = shmget(IPC_PRIVATE, 5000, 0600);
    char *memory = shmat(id, 0, 0);
    CHECK(shmctl(id, IPC_RMID, 0) == 0);
    if (!fork()) {
        memory[8000] = 7;
        _exit(shmctl(id, IPC_STAT, &status) || status.shm_nattch != 2);
    }
    reap();
    CHECK(memory[8000] == 7 && shmctl(id, IPC_STAT, &status) == 0);
    CHECK(status.shm_nattch == 1 && status.shm_segsz == 5000 && status.shm_perm.mode == (0600 | SHM_DEST));
    FAILS(shmdt(memory + 4096), EINVAL);
    CHECK(shmdt(memory) == 0);
    FAILS(shmctl(id, IPC_STAT, &status), EINVAL);
}

static void post(union sigval value) { sem_post(value.sival_ptr); }

static void queues(void) {
    char name[32], text[16];
    unsigned priority;
    sem_t told;
    sem_init(&told, 0, 0);
    sprintf(name, "/cloison-test-%d", getpid());
    mqd_t queue = mq_open(name, O_CREAT | O_EXCL | O_RDWR | O_NONBLOCK, 0600, &(struct mq_attr){0, 2, 16});
    CHECK(queue >= 0 && mq_unlink(name) == 0);
    struct sigevent event = {.sigev_notify = SIGEV_THREAD, .sigev_notify_function = post, .sigev_value.sival_ptr = &told};
    CHECK(mq_notify(queue, &event) == 0);
    FAILS(mq_notify(queue, &event), EBUSY);
    CHECK(mq_send(queue, "low", 3, 1) == 0 && mq_send(queue, "high", 4, 9) == 0 && sem_wait(&told) == 0);
    FAILS(mq_send(queue, "", 0, 0), EAGAIN);
    FAILS(mq_receive(queue, text, 15, 0), EMSGSIZE);
    CHECK(mq_receive(queue, text, 16, &priority) == 4 && priority == 9);
}

static void asynchronous(void) {
    aio_context_t context = 0;
    struct io_event events[2];
    int ends[2], file = open("data", O_CREAT | O_RDWR, 0600), counter = eventfd(0, 0);
    eventfd_t count;
    CHECK(pipe(ends) == 0 && syscall(SYS_io_setup, 4, &context) == 0);
    struct iocb polling = {.aio_data = 1, .aio_lio_opcode = IOCB_CMD_POLL, .aio_fildes = ends[0], .aio_buf = POLLIN};
    struct iocb writing = {.aio_data = 2, .aio_lio_opcode = IOCB_CMD_PWRITE, .aio_fildes = file, .aio_buf = (long)"abc",
                           .aio_nbytes = 3, .aio_offset = 4, .aio_flags = IOCB_FLAG_RESFD, .aio_resfd = counter};
    CHECK(syscall(SYS_io_submit, context, 2, (struct iocb *[]){&polling, &writing}) == 2);
    CHECK(eventfd_read(counter, &count) == 0 && lseek(file, 0, SEEK_END) == 7);
    CHECK(syscall(SYS_io_getevents, context, 1, 2, events, 0) == 1 && events[0].data == 2 && events[0].res == 3);
    CHECK(write(ends[1], "", 1) == 1);
    CHECK(syscall(SYS_io_getevents, context, 1, 2, events, 0) == 1 && events[0].data == 1 && events[0].res & POLLIN);
    CHECK(syscall(SYS_io_destroy, context) == 0);
    FAILS(syscall(SYS_io_destroy, context), EINVAL);
}

int main(void) {
    messages();
    semaphores();
    segments();
    queues();
    asynchronous();
    puts("ok");
}
