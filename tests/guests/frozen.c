// Waits that a freeze must not change. Each prints a dot before it waits, and "ok" if its result is right.
#include "check.h"
#include <linux/aio_abi.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>

// The parent holds the mutex until it is killed.
static void robust(void) {
  pthread_mutex_t *mutex = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  CHECK(pthread_mutex_init(mutex, &attributes) == 0 && pthread_mutex_lock(mutex) == 0);
  if (fork()) pause();
  CHECK(write(1, ".", 1) == 1 && pthread_mutex_lock(mutex) == EOWNERDEAD);
}

// The first request writes the dot, so it shows if it is made twice.
static void aio(void) {
  aio_context_t context = 0;
  char dot = '.', byte = 0;
  struct iocb first = {.aio_lio_opcode = IOCB_CMD_PWRITE, .aio_fildes = 1, .aio_buf = (size_t)&dot, .aio_nbytes = 1};
  struct iocb second = {.aio_lio_opcode = IOCB_CMD_PREAD, .aio_fildes = 0, .aio_buf = (size_t)&byte, .aio_nbytes = 1};
  struct iocb *requests[] = {&first, &second};
  struct io_event events[3];
  CHECK(syscall(SYS_io_setup, 2, &context) == 0 && syscall(SYS_io_submit, context, 2, requests) == 2);
  CHECK(syscall(SYS_io_getevents, context, 2, 3, events, 0) == 2);
  CHECK(events[0].res == 1 && events[1].res == 1 && byte == 'x');
}

int main(int count, char **arguments) {
  CHECK(count == 2);
  strcmp(arguments[1], "robust") ? aio() : robust();
  return write(1, "ok", 2) != 2;
}
