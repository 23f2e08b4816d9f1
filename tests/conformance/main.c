// Runs the tests in the current directory. Usage: conformance [--tap] [--expected-failures FILE] [PREFIX] [-PREFIX...]
// It runs the tests whose names have the first prefix, and none of those with a dash.
// Each line of FILE is a test's name, a colon and a reason. Those tests still run, and must fail.
// With --tap it reports every test, in the Test Anything Protocol. With --list alone it only names them.
// The exit status is 0 if all passed, 77 if none failed but some were skipped, and otherwise 1.
#include "check.h"
#include <ftw.h>

enum { MAX_TESTS = 1024, TIME_LIMIT_MS = 60000 };

static struct { char *name; void (*run)(void); } tests[MAX_TESTS];
static int test_count;
const char *test_name;
int is_tap;

void add_test(const char *file, const char *name, void (*run)(void)) {
  const char *subsystem = basename(file);
  CHECK(test_count < MAX_TESTS);
  OK(asprintf(&tests[test_count].name, "%.*s.%s", (int)strcspn(subsystem, "."), subsystem, name));
  tests[test_count++].run = run;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
  return remove(path);
}

// The test's wait status. Its processes hold a pipe open, so that their end is seen without a signal.
static int run(void (*test)(void)) {
  char directory[] = "conformance-XXXXXX";
  int alive[2];
  CHECK(mkdtemp(directory));
  OK(pipe2(alive, O_CLOEXEC));
  pid_t child = CHILD(close(alive[0]), setsid(), umask(022), OK(chdir(directory)), test());
  close(alive[1]);
  if (!events_of(alive[0], TIME_LIMIT_MS)) puts("#  timed out"), kill(-child, SIGKILL);
  close(alive[0]);
  int status = reap(child);
  nftw(directory, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
  return status;
}

static int is_chosen(const char *name, char **prefixes) {
  for (; *prefixes; prefixes++) {
    int excludes = **prefixes == '-';
    int matches = !strncmp(name, *prefixes + excludes, strlen(*prefixes + excludes));
    if (matches == excludes) return 0;
  }
  return 1;
}

int main(int argc, char **argv) {
  // For the tests of execve(2).
  if (argc > 2 && !strcmp(argv[1], "--exit")) return atoi(argv[2]);
  char *expected = "\n";
  int passed = 0, failed = 0, skipped = 0, known = 0;
  // A limit of 1 keeps the tests' crashes even from a host that pipes cores to a program.
  struct rlimit cores;
  OK(getrlimit(RLIMIT_CORE, &cores));
  cores.rlim_cur = !!cores.rlim_max;
  OK(setrlimit(RLIMIT_CORE, &cores));
  setvbuf(stdout, 0, _IOLBF, 0);
  if (argc > 1 && !strcmp(argv[1], "--list")) {
    for (int i = 0; i < test_count; i++) puts(tests[i].name);
    return 0;
  }
  if (argc > 1 && !strcmp(argv[1], "--tap")) is_tap = puts("TAP version 13") >= 0, argc--, argv++;
  if (argc > 2 && !strcmp(argv[1], "--expected-failures")) OK(asprintf(&expected, "\n%s", text_of(argv[2]))), argv += 2;
  for (int i = 0; i < test_count; i++) {
    char entry[160];
    if (!is_chosen(tests[i].name, argv + 1)) continue;
    test_name = tests[i].name;
    sprintf(entry, "\n%s:", tests[i].name);
    int status = run(tests[i].run), is_expected = !!strstr(expected, entry);
    const char *name = tests[i].name;
    if (status == W_EXITCODE(SKIPPED, 0)) {
      skipped++;
    } else if (is_expected && status) {
      printf(is_tap ? "not ok - %s # TODO\n" : "EXPECTED FAILURE %s\n", name), known++;
    } else if (is_expected) {
      printf("%s %s: it passes, so take it off the list\n", is_tap ? "not ok -" : "FAIL", name), failed++;
    } else if (status) {
      printf("%s %s: wait status %#x\n", is_tap ? "not ok -" : "FAIL", name, status), failed++;
    } else {
      if (is_tap) printf("ok - %s\n", name);
      passed++;
    }
  }
  if (known && !is_tap) printf("%d expected failures\n", known);
  if (is_tap) printf("1..%d\n", passed + failed + skipped + known);
  else printf("%d passed, %d failed, %d skipped\n", passed, failed, skipped);
  return failed ? 1 : skipped ? SKIPPED : !passed;
}
