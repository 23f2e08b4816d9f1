// Holds one of most kinds of object while it waits for a line of input, and then checks them.
// It has no C library, which would choose its code by the processor, and make the sample large.
#define _GNU_SOURCE
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/netlink.h>
#include <netinet/in.h>
#include <sched.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/sem.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>

static long call(long number, long a, long b, long c, long d, long e, long f) {
  register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
  __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9) : "rcx", "r11", "memory");
  return number;
}
#define SIX(name, a, b, c, d, e, f, ...) call(name, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))
#define TRY(name, ...) SIX(SYS_##name, __VA_ARGS__, 0, 0, 0, 0, 0, 0)
#define TEXT(line) #line
#define LINE(line) "line " TEXT(line) "\n"
#define CHECK(condition) ((condition) ? 0 : (TRY(write, 2, LINE(__LINE__), sizeof LINE(__LINE__) - 1), TRY(exit_group, 1)))
#define DO(...) ({ long result = TRY(__VA_ARGS__); CHECK(result >= 0); result; })

static char buffer[256], stack[4096];
static int word, caught;
static volatile int has_woken;

static int has(int fd, const char *text) {
  long count = DO(read, fd, buffer, sizeof buffer), index = 0;
  while (index < count && text[index] && buffer[index] == text[index]) index++;
  return !text[index];
}

static int opened(const char *path, int flags) { return DO(open, path, flags, 0600); }
static void handler(int number) { caught = number; }
void restorer(void);
__asm__("restorer: mov $15, %eax; syscall");

static void waiter(void) {
  while (!word) TRY(futex, &word, 128, 0);
  has_woken = 1, TRY(exit, 0);
}

static void start_thread(void) {
  long number = SYS_clone, flags = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD | CLONE_SYSVSEM;
  __asm__ volatile("syscall; test %%eax, %%eax; jnz 1f; call *%%rbx; 1:"
                   : "+a"(number) : "D"(flags), "S"(stack + sizeof stack), "b"(waiter) : "rcx", "r11", "memory");
}

// A program keeps this address, so every release must have the function there.
static void *clock_in_vdso(long *words) {
  for (words += *words + 2; *words++;) {}
  while (*words != AT_SYSINFO_EHDR) words += 2;
  char *base = (char *)words[1], *names = 0;
  Elf64_Phdr *segment = (void *)(base + ((Elf64_Ehdr *)base)->e_phoff);
  while (segment->p_type != PT_DYNAMIC) segment++;
  Elf64_Sym *symbol = 0;
  for (Elf64_Dyn *entry = (void *)(base + segment->p_offset); entry->d_tag; entry++) {
    if (entry->d_tag == DT_STRTAB) names = base + entry->d_un.d_ptr;
    if (entry->d_tag == DT_SYMTAB) symbol = (void *)(base + entry->d_un.d_ptr);
  }
  for (;; symbol++) {
    const char *found = names + symbol->st_name, *wanted = "__vdso_clock_gettime";
    while (*found && *found == *wanted) found++, wanted++;
    if (*found == *wanted) return base + symbol->st_value;
  }
}

__asm__(".globl _start; _start: mov %rsp, %rdi; call start");

void start(long *words) {
  int (*get_time)(int, struct timespec *) = clock_in_vdso(words);
  int status, pipe[2], pair[2], zero = 0, size = sizeof(struct sockaddr_in);
  long zombie = DO(fork, 0) ?: TRY(exit, 7);
  long stopped = DO(fork, 0) ?: (TRY(setsid, 0), TRY(unshare, CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWNET), TRY(kill, 0, SIGSTOP), TRY(exit, 8));
  DO(waitid, P_PID, stopped, buffer, WSTOPPED);
  int pidfd = DO(pidfd_open, stopped);
  start_thread();

  DO(pipe, pipe), DO(write, pipe[1], "pipe", 4);
  DO(socketpair, AF_UNIX, SOCK_STREAM, 0, pair), DO(write, pair[0], "unix", 4);
  struct sockaddr_in address = {AF_INET, 0x901f, {0x0100007f}};
  int listener = DO(socket, AF_INET, SOCK_STREAM), client = DO(socket, AF_INET, SOCK_STREAM), udp = DO(socket, AF_INET, SOCK_DGRAM);
  DO(bind, listener, &address, size), DO(listen, listener, 4), DO(connect, client, &address, size), DO(write, client, "tcp", 3);
  DO(bind, udp, &address, size), DO(sendto, udp, "udp", 3, 0, &address, size);
  int netlink = DO(socket, AF_NETLINK, SOCK_RAW);
  DO(write, netlink, ((int[]){32, 0x3010012, 9, 0, 0, 0, 0, 0}), 32);
  int master = opened("/dev/ptmx", O_RDWR | O_NOCTTY);
  DO(ioctl, master, TIOCSPTLCK, &zero);
  int slave = opened("/dev/pts/0", O_RDWR | O_NOCTTY);
  DO(write, master, "tty\n", 4);

  long blocked = 1 << (SIGUSR1 - 1) | 1 << (SIGUSR2 - 1), timer = 0, context = 0;
  int counter = DO(eventfd, 'e'), poll = DO(epoll_create, 1), timerfd = DO(timerfd_create, CLOCK_MONOTONIC);
  int signals = DO(signalfd, -1, &blocked, 8);
  struct itimerspec hour = {.it_value = {3600}}, left;
  DO(epoll_ctl, poll, EPOLL_CTL_ADD, counter, (&(struct epoll_event){EPOLLIN, {.u64 = 5}}));
  DO(timerfd_settime, timerfd, 0, &hour), DO(timer_create, CLOCK_MONOTONIC, 0, &timer), DO(timer_settime, timer, 0, &hour);
  DO(rt_sigaction, SIGUSR1, ((long[]){(long)handler, 0x4000000, (long)restorer, 0}), 0, 8), DO(rt_sigprocmask, SIG_BLOCK, &blocked, 0, 8);
  DO(tkill, DO(gettid, 0), SIGUSR1), DO(tkill, DO(gettid, 0), SIGUSR2), DO(io_setup, 2, &context);

  int segment = DO(shmget, 1, 4096, IPC_CREAT | 0600), set = DO(semget, 1, 1, IPC_CREAT | 0600), queue = DO(msgget, 1, IPC_CREAT | 0600);
  int posix_queue = DO(mq_open, "queue", O_CREAT | O_RDWR, 0600, ((long[8]){0, 2, 16}));
  char *attached = (char *)DO(shmat, segment), *private = (char *)DO(mmap, 0, 5 << 12, 3, MAP_PRIVATE | MAP_ANONYMOUS, -1);
  *attached = 's';
  for (int page = 0; page < 5; page++) private[page << 12] = 'p';
  DO(semop, set, (&(struct sembuf){0, 3, SEM_UNDO}), 1), DO(msgsnd, queue, ((long[]){1, 'm'}), 1), DO(mq_timedsend, posix_queue, "q", 1);

  int watches = DO(inotify_init, 0), kept = opened("/data/kept", O_RDONLY), edited = opened("/data/edited", O_WRONLY | O_APPEND);
  DO(inotify_add_watch, watches, "/data", IN_DELETE), DO(unlink, "/data/deleted"), DO(write, edited, "new", 3), DO(read, kept, buffer, 1);
  int file = opened("/dev/shm/file", O_CREAT | O_RDWR), directory = opened("/data", O_RDONLY), name = opened("/proc/self/comm", O_RDONLY);
  int device = opened("/dev/full", O_WRONLY), namespace = opened("/proc/self/ns/uts", O_RDONLY), cpus = opened("/sys/devices/system/cpu/online", O_RDONLY);
  DO(write, file, "file", 4), DO(flock, file, LOCK_EX), DO(symlink, "file", "/dev/shm/link"), DO(setxattr, "/data/kept", "user.a", "x", 1);
  char *shared = (char *)DO(mmap, 0, 4096, 3, MAP_SHARED, file);
  struct sock_filter filter[] = {{0x20}, {0x15, 0, 1, SYS_mkdir}, {6, 0, 0, 0x50000 | EDOM}, {6, 0, 0, 0x7fff0000}};
  DO(prctl, 38, 1), DO(seccomp, 1, 0, (&(struct sock_fprog){4, filter}));
  struct timespec before, after;
  get_time(CLOCK_MONOTONIC, &before);

  DO(write, 1, "ready\n", 6);
  CHECK(has(0, "\n"));

  CHECK(get_time(CLOCK_MONOTONIC, &after) == 0 && after.tv_sec >= before.tv_sec && after.tv_sec < before.tv_sec + 600);
  CHECK(DO(wait4, zombie, &status) == zombie && status == 7 << 8);
  DO(pidfd_send_signal, pidfd, SIGCONT);
  CHECK(DO(wait4, stopped, &status) == stopped && status == 8 << 8);
  word = 1, DO(futex, &word, 129, 1);
  while (!has_woken) TRY(sched_yield, 0);
  CHECK(has(pipe[0], "pipe") && has(pair[1], "unix") && has(DO(accept, listener), "tcp") && has(udp, "udp") && has(slave, "tty\n"));
  CHECK(DO(read, netlink, buffer, sizeof buffer) > 16 && ((struct nlmsghdr *)buffer)->nlmsg_seq == 9);
  CHECK(DO(epoll_wait, poll, buffer, 1) == 1 && buffer[4] == 5 && has(counter, "e"));
  CHECK(DO(timerfd_gettime, timerfd, &left) == 0 && left.it_value.tv_sec > 3000);
  CHECK(DO(timer_gettime, timer, &left) == 0 && left.it_value.tv_sec > 3000);
  blocked = 1 << (SIGUSR1 - 1), DO(rt_sigprocmask, SIG_UNBLOCK, &blocked, 0, 8);
  CHECK(caught == SIGUSR1 && has(signals, "\x0c") && DO(io_destroy, context) == 0);
  CHECK(*attached == 's' && *(char *)DO(shmat, segment) == 's' && private[4 << 12] == 'p' && DO(semctl, set, 0, GETVAL) == 3);
  CHECK(DO(msgrcv, queue, buffer, 9) == 1 && buffer[8] == 'm' && DO(mq_timedreceive, posix_queue, buffer, 16) == 1 && *buffer == 'q');
  CHECK(has(watches, "\1") && has(kept, "ept") && has(opened("/data/edited", O_RDONLY), "oldnew") && TRY(access, "/data/deleted") == -ENOENT);
  *shared = 'F';
  CHECK(has(opened("/dev/shm/link", O_RDONLY), "File") && TRY(flock, opened("/dev/shm/file", O_RDONLY), LOCK_SH | LOCK_NB) == -EAGAIN);
  CHECK(DO(getdents64, directory, buffer, sizeof buffer) > 0 && DO(getxattr, "/data/kept", "user.a") == 1 && has(name, "guest\n"));
  CHECK(TRY(write, device, "x", 1) == -ENOSPC && DO(ioctl, namespace, 0xb703) == CLONE_NEWUTS && has(cpus, "0") && TRY(mkdir, "/x") == -EDOM);
  DO(write, 1, "as it was\n", 10), TRY(exit_group, 0);
}
