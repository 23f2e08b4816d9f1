// Jumps to each `syscall` instruction of the stub, with calls that the Sentry has not injected.
// The jumper shares this process's memory, so a call that ran would show in `page`.
#define _GNU_SOURCE
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>

enum { PAGE = 4096 };
static char page[PAGE] __attribute__((aligned(PAGE))), stack[16 * PAGE];
static const unsigned char *site;

static const long calls[][5] = {
    {SYS_madvise, (long)page, PAGE, MADV_DONTNEED},
    {SYS_mmap, (long)page, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED},
    {SYS_munmap, (long)page, PAGE},
    {SYS_clone, CLONE_PARENT | SIGCHLD},
    {SYS_getrandom, (long)page, PAGE},
    {SYS_read, 0, (long)page, PAGE},
};

static int jump(void *argument) {
  const long *call = argument;
  register long r10 __asm__("r10") = call[4], r8 __asm__("r8") = -1, r9 __asm__("r9") = 0;
  __asm__ volatile("jmp *%0" ::"b"(site), "a"(call[0]), "D"(call[1]), "S"(call[2]), "d"(call[3]), "r"(r10),
                   "r"(r8), "r"(r9));
  return 0;
}

int main(void) {
  const unsigned char *code = (const unsigned char *)getauxval(AT_SYSINFO_EHDR) + PAGE;
  // The vDSO comes first, and its syscalls are a guest's own. It ends at the first `syscall; hlt`.
  site = (const unsigned char *)memmem(code, PAGE, "\x0f\x05\xf4", 3) + 3;
  int sites = 0, survivors = 0;
  for (; (site = memmem(site, code + PAGE - site, "\x0f\x05", 2)); site++, sites++)
    for (size_t i = 0; i < sizeof calls / sizeof *calls; i++) {
      int status;
      strcpy(page, "untouched");
      waitpid(clone(jump, stack + sizeof stack, CLONE_VM | SIGCHLD, (void *)calls[i]), &status, 0);
      survivors += !WIFSIGNALED(status) || (WTERMSIG(status) != SIGKILL && WTERMSIG(status) != SIGSYS);
      if (strcmp(page, "untouched")) return printf("syscall %ld ran\n", calls[i][0]);
    }
  // The loader page lay before a page that starts with a `ret`, unless there are no fast paths.
  const unsigned char *after_loader = code + 5 * PAGE;
  site = after_loader - 2;
  for (size_t i = 0; i < sizeof calls / sizeof *calls; i++) {
    int status;
    waitpid(clone(jump, stack + sizeof stack, CLONE_VM | SIGCHLD, (void *)calls[i]), &status, 0);
    survivors += !WIFSIGNALED(status) || WTERMSIG(status) != SIGSEGV;
    if (strcmp(page, "untouched")) return printf("syscall %ld ran from the loader page\n", calls[i][0]);
  }
  if (*after_loader == 0xc3) printf("the loader page and ");
  printf("%s, %d survivors\n", sites >= 10 ? "every site tried" : "too few sites", survivors);
}
