// Prints what its library's function gives, and how many pages near its libraries can be read but are not in its map.
#include "check.h"
#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <sys/auxv.h>

enum { PAGE = 4096, REACH = 2048 };
int answer(void);
static sigjmp_buf faulted;

static void leave(int signal) { siglongjmp(faulted, signal); }

int main(void) {
  static char is_mapped[REACH];
  unsigned long lowest = getauxval(AT_BASE) - (REACH - 1) * PAGE, start, end;
  FILE *maps = fopen("/proc/self/maps", "r");
  while (fscanf(maps, "%lx-%lx%*[^\n]", &start, &end) == 2)
    for (int page = 0; page < REACH; page++) is_mapped[page] |= lowest + page * PAGE - start < end - start;
  signal(SIGSEGV, leave);
  volatile int strays = 0;
  for (volatile int page = 0; page < REACH; page++) {
    // Trampolines are not in the map either. They lie in the 16 KiB below a library.
    int may_be_trampoline = memchr(is_mapped + page, 1, page + 5 < REACH ? 5 : REACH - page) != 0;
    if (page % 4 == 0 && !may_be_trampoline && !sigsetjmp(faulted, 1)) strays += *(volatile char *)(lowest + page * PAGE) | 1;
  }
  printf("%d %d\n", answer(), strays);
}
