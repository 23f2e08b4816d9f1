// A dynamic loader that maps a page and then the file `secret` below it, or looks below the page instead. It has no C library.
// Usage: PROGRAM map | look | after     `after` first makes a call that no loader makes while it maps libraries.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

static long call(long number, long a, long b, long c, long d, long e) {
  register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = 0;
  __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9) : "rcx", "r11", "memory");
  return number;
}

__attribute__((used)) static void start(char **stack) {
  char *page = (char *)call(SYS_mmap, 0, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1), way = *stack[2];
  if (way == 'm') {
    long fd = call(SYS_open, (long)"secret", O_RDONLY, 0, 0, 0);
    call(SYS_mmap, (long)page - (1 << 24), 4096, PROT_READ, MAP_PRIVATE | MAP_FIXED, fd);
  }
  if (way == 'a') call(SYS_getppid, 0, 0, 0, 0, 0);
  call(SYS_exit_group, page[-(1 << 24)], 0, 0, 0, 0);
}

__asm__(".globl _start; _start: mov %rsp, %rdi; call start");
