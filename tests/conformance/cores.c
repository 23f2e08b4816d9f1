#include "check.h"
#include <elf.h>
#include <sys/prctl.h>
#include <sys/procfs.h>

static void allow_cores(void) {
  if (strcmp(text_of("/proc/sys/kernel/core_pattern"), "core\n") || *text_of("/proc/sys/kernel/core_uses_pid") != '0')
    SKIP("this host sends cores elsewhere");
  if (setrlimit(RLIMIT_CORE, &(struct rlimit){64 << 20, 64 << 20})) SKIP("cores are forbidden here");
}

static Elf64_Ehdr *map_core(void) {
  int fd = OK(open("core", O_RDONLY));
  return OK(mmap(0, lseek(fd, 0, SEEK_END), PROT_READ, MAP_PRIVATE, fd, 0));
}

// Where the core holds the byte at an address, or null.
static char *in_core(Elf64_Ehdr *core, void *address) {
  for (Elf64_Phdr *part = (void *)core + core->e_phoff, *end = part + core->e_phnum; part < end; part++)
    if (part->p_type == PT_LOAD && (uintptr_t)address - part->p_vaddr < part->p_filesz)
      return (char *)core + part->p_offset + ((uintptr_t)address - part->p_vaddr);
  return 0;
}

static void *rest(void *unused) { return pause(), unused; }

TEST(a_core_holds_the_memory_and_every_thread) {
  allow_cores();
  char *pages = OK(mmap(0, 2 * PAGE, READ_WRITE, ANONYMOUS, -1, 0));
  pthread_t thread;
  OK(madvise(pages + PAGE, PAGE, MADV_DONTDUMP));
  pid_t child = CHILD(pages[0] = pages[PAGE] = 7, pthread_create(&thread, 0, rest, 0), abort());
  EQUAL(reap(child), SIGABRT | WCOREFLAG);
  Elf64_Ehdr *core = map_core();
  CHECK(core->e_type == ET_CORE && *in_core(core, pages) == 7 && !in_core(core, pages + PAGE));
  Elf64_Phdr *notes = (void *)core + core->e_phoff;
  int threads = 0;
  for (void *next = (void *)core + notes->p_offset, *end = next + notes->p_filesz; next < end;) {
    Elf64_Nhdr *note = next;
    struct elf_prstatus *status = next + sizeof *note + (note->n_namesz + 3) / 4 * 4;
    if (note->n_type == NT_PRSTATUS) {
      CHECK(note->n_descsz == sizeof *status && status->pr_cursig == SIGABRT);
      EQUAL(status->pr_pid == child, !threads++);
    }
    next = (void *)status + (note->n_descsz + 3) / 4 * 4;
  }
  EQUAL(threads, 2);
}

TEST(a_signal_from_another_process_dumps_too) {
  siginfo_t info;
  allow_cores();
  signal(SIGQUIT, SIG_DFL);
  OK(kill(CHILD(pause()), SIGQUIT)), OK(waitid(P_ALL, 0, &info, WEXITED));
  CHECK(info.si_code == CLD_DUMPED && info.si_status == SIGQUIT);
}

TEST(no_core_unless_it_is_allowed) {
  allow_cores();
  EQUAL(reap(CHILD(raise(SIGTERM))), SIGTERM);
  EQUAL(reap(CHILD(prctl(PR_SET_DUMPABLE, 0), abort())), SIGABRT);
  EQUAL(reap(CHILD(setrlimit(RLIMIT_CORE, &(struct rlimit){0}), abort())), SIGABRT);
  FAILS(access("core", F_OK), ENOENT);
  OK(mkdir("core", 0755));
  EQUAL(reap(CHILD(abort())), SIGABRT);
}

TEST(the_filter_chooses_what_a_core_holds) {
  allow_cores();
  char *private = OK(mmap(0, PAGE, READ_WRITE, ANONYMOUS, -1, 0));
  char *shared = OK(mmap(0, PAGE, PROT_READ, MAP_SHARED, file_with("file", "x"), 0));
  int filter = OK(open("/proc/self/coredump_filter", O_WRONLY));
  FAILS(write(filter, "8 1", 3), EINVAL), OK(write(filter, "0x1008\n", 7));
  CHECK(!strcmp(text_of("/proc/self/coredump_filter"), "00000008\n"));
  EQUAL(reap(CHILD(*private = 7, abort())), SIGABRT | WCOREFLAG);
  Elf64_Ehdr *core = map_core();
  CHECK(!in_core(core, private) && *in_core(core, shared) == 'x');
}
