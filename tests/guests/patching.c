// Makes enough syscalls to have their sites patched, and checks that nothing but speed changes.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <ucontext.h>
#include <unistd.h>

#define CHECK(ok) ((ok) ? (void)0 : (printf("line %d: %s\n", __LINE__, #ok), exit(1)))

// getppid, with a pattern in the red zone, a vector register and the carry flag. Returns 0 if all survive.
long probe(long pattern);
extern const unsigned char probe_site[], __executable_start[], __etext[];
__asm__(".text\n.balign 64\nprobe: .cfi_startproc\n"
        "mov %rdi, -8(%rsp); mov %rdi, -128(%rsp); movq %rdi, %xmm7; stc\n"
        "probe_site: mov $110, %eax; syscall\n"
        "setnc %al; movzbl %al, %eax; movq %xmm7, %rdx; xor %rdi, %rdx; or %rdx, %rax\n"
        "mov -8(%rsp), %rdx; xor %rdi, %rdx; or %rdx, %rax; xor -128(%rsp), %rdi; or %rdi, %rax; ret\n"
        ".cfi_endproc");

// read, with no instruction that could hold a jump. The padding before it can.
long short_read(int descriptor);
extern const unsigned char padding[], short_site[];
__asm__(".text\n.balign 64\n.cfi_startproc; ret; .cfi_endproc\npadding: .nops 7\n"
        "short_read: short_site: .cfi_startproc; xor %eax, %eax; syscall; ret; .cfi_endproc");

static volatile int ticks, strays;

static void on_tick(int number, siginfo_t *info, void *context) {
  const unsigned char *at = (void *)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
  strays += at < __executable_start || at >= __etext || (at >= padding && at < short_site);
  ticks++;
}

static void heat(void) {
  for (long i = 0; i < 2000; i++) CHECK(probe(i * 0x0101010101) == 0 && short_read(-1) == -EBADF);
}

int main(int argc, char **argv) {
  const volatile unsigned char *site = probe_site, *other_site = short_site;
  heat();
  printf("%s\n", *site == 0xb8 ? "unpatched" : "patched");
  CHECK((*site == 0xb8) == (*other_site == 0x31));

  // A handler only ever sees addresses of the program's own.
  sigaction(SIGALRM, &(struct sigaction){.sa_sigaction = on_tick, .sa_flags = SA_SIGINFO}, 0);
  setitimer(ITIMER_REAL, &(struct itimerval){{0, 2000}, {0, 2000}}, 0);
  ticks = strays = 0;  // The first tick can come before the C library has returned.
  while (ticks < 200) CHECK(probe(ticks) == 0 && short_read(-1) == -EBADF);
  CHECK(strays == 0);
  signal(SIGALRM, SIG_IGN);

  static long word = 42;
  if (!strcmp(argv[1], "gs")) {
    CHECK(syscall(SYS_arch_prctl, ARCH_SET_GS, &word) == 0);
    __asm__ volatile("incq %%gs:0" ::: "memory");
    CHECK(word == 43);
  } else {
    CHECK(mprotect((void *)((long)site & -4096), 4096, PROT_READ | PROT_WRITE | PROT_EXEC) == 0);
  }
  heat();
  CHECK(*site == 0xb8 && *other_site == 0x31);
}
