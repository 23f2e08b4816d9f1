// Priority-inheriting futexes, futex_waitv and membarrier.
#include "check.h"
#include <linux/futex.h>
#include <linux/membarrier.h>
#include <pthread.h>
#include <sys/syscall.h>

static pthread_mutex_t mutex;
static _Atomic unsigned word, lock, done;
static int count;

static long futex(_Atomic unsigned *address, int operation, long value, void *fourth, _Atomic unsigned *other) {
    return syscall(SYS_futex, address, operation, value, fourth, other, 0);
}

static pthread_t start(void *(*body)(void *)) {
    pthread_t thread;
    CHECK(pthread_create(&thread, 0, body, 0) == 0);
    return thread;
}

static void *add(void *) {
    for (int i = 0; i < 200; i++) {
        CHECK(pthread_mutex_lock(&mutex) == 0);
        int seen = count;
        sched_yield();
        count = seen + 1;
        CHECK(pthread_mutex_unlock(&mutex) == 0);
    }
    return 0;
}

static void *die_holding(void *) {
    CHECK(pthread_mutex_lock(&mutex) == 0);
    done = 1;
    while (!(*(volatile unsigned *)&mutex & FUTEX_WAITERS)) sched_yield();
    return 0;
}

static void mutexes_exclude_and_outlive_their_owner(void) {
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setprotocol(&kind, PTHREAD_PRIO_INHERIT);
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    CHECK(pthread_mutex_init(&mutex, &kind) == 0);
    pthread_t threads[] = {start(add), start(add), start(add)};
    for (int i = 0; i < 3; i++) pthread_join(threads[i], 0);
    CHECK(count == 600);
    start(die_holding);
    while (!done) sched_yield();
    CHECK(pthread_mutex_lock(&mutex) == EOWNERDEAD);
    CHECK(pthread_mutex_consistent(&mutex) == 0 && pthread_mutex_unlock(&mutex) == 0);
}

static void *be_requeued(void *) {
    FAILS(futex(&lock, FUTEX_TRYLOCK_PI, 0, 0, 0), EAGAIN);
    FAILS(futex(&lock, FUTEX_LOCK_PI, 0, &(struct timespec){1, 0}, 0), ETIMEDOUT);
    FAILS(futex(&lock, FUTEX_UNLOCK_PI, 0, 0, 0), EPERM);
    CHECK(futex(&word, FUTEX_WAIT_REQUEUE_PI, 0, 0, &lock) == 0);
    CHECK((lock & FUTEX_TID_MASK) == gettid() && futex(&lock, FUTEX_UNLOCK_PI, 0, 0, 0) == 0);
    return 0;
}

static void requeues_to_a_lock(void) {
    CHECK(futex(&lock, FUTEX_LOCK_PI, 0, 0, 0) == 0);
    FAILS(futex(&lock, FUTEX_LOCK_PI, 0, 0, 0), EDEADLK);
    pthread_t thread = start(be_requeued);
    while (futex(&word, FUTEX_CMP_REQUEUE_PI, 1, (void *)1, &lock) == 0) sched_yield();
    CHECK(futex(&lock, FUTEX_UNLOCK_PI, 0, 0, 0) == 0);
    pthread_join(thread, 0);
    CHECK(lock == 0);
    lock = FUTEX_TID_MASK;
    FAILS(futex(&lock, FUTEX_LOCK_PI, 0, 0, 0), ESRCH);
}

static void *wake_word(void *) {
    while (futex(&word, FUTEX_WAKE, 1, 0, 0) == 0) sched_yield();
    return 0;
}

static void waits_for_several(void) {
    struct futex_waitv both[] = {{0, (long)&done, FUTEX_32}, {0, (long)&word, FUTEX_32}};
    FAILS(syscall(SYS_futex_waitv, both, 2, 0, 0, 0), EAGAIN);
    done = 0;
    start(wake_word);
    CHECK(syscall(SYS_futex_waitv, both, 2, 0, 0, 0) == 1);
}

static void *spin(void *) {
    while (!done) {}
    return 0;
}

static void barriers_reach_a_busy_thread(void) {
    pthread_t thread = start(spin);
    FAILS(syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0), EPERM);
    CHECK(syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0) == 0);
    for (int i = 0; i < 50; i++) CHECK(syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0) == 0);
    done = 1;
    pthread_join(thread, 0);
}

int main(void) {
    mutexes_exclude_and_outlive_their_owner();
    requeues_to_a_lock();
    waits_for_several();
    barriers_reach_a_busy_thread();
    puts("ok");
}
