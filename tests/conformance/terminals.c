#include "check.h"
#include <pty.h>

static int master, slave;

// Opens a terminal and makes it this session's.
static void take_terminal(void) {
  OK(openpty(&master, &slave, 0, 0, 0)), OK(ioctl(slave, TIOCSCTTY, 0));
  signal(SIGHUP, SIG_IGN);
}

static void await_signals(int count) {
  while (signals < count) usleep(1000);
}

TEST(dev_tty_is_the_controlling_terminal) {
  FAILS(open("/dev/tty", O_RDWR), ENXIO);
  take_terminal(), OK(write(OK(open("/dev/tty", O_RDWR)), "x", 1));
  expect_read(master, "x");
  EQUAL(tcgetpgrp(slave), getpgrp());
}

TEST(lines_are_edited_before_they_are_read) {
  take_terminal(), OK(write(master, "junk\025ab\177c\rnext\004", 15));
  expect_read(slave, "ac\n"), expect_read(slave, "next");
}

TEST(control_c_signals_unless_the_terminal_is_raw) {
  struct termios modes;
  take_terminal(), count_signal(SIGINT, SA_RESTART), OK(write(master, "\003", 1)), await_signals(1);
  OK(tcgetattr(slave, &modes)), cfmakeraw(&modes), OK(tcsetattr(slave, TCSANOW, &modes)), OK(write(master, "\003", 1));
  expect_read(slave, "\003");
  EQUAL(signals, 1);
}

TEST(only_a_new_size_signals) {
  struct winsize size = {30, 100}, seen;
  take_terminal(), count_signal(SIGWINCH, 0);
  OK(ioctl(master, TIOCSWINSZ, &size)), OK(ioctl(master, TIOCSWINSZ, &size)), OK(ioctl(slave, TIOCGWINSZ, &seen));
  CHECK(signals == 1 && seen.ws_col == 100);
}

TEST(flushing_drops_unread_input) {
  take_terminal(), OK(write(master, "stale\n", 6)), events_of(slave, -1);
  OK(tcdrain(slave)), OK(tcflush(slave, TCIFLUSH));
  EQUAL(events_of(slave, 0), POLLOUT);
}

TEST(a_background_job_stops_when_it_reads) {
  int status;
  take_terminal();
  pid_t job = CHILD(setpgid(0, 0), read(slave, &status, 1));
  OK(waitpid(job, &status, WUNTRACED)), kill(job, SIGKILL);
  EQUAL(WSTOPSIG(status), SIGTTIN);
}

TEST(closing_the_master_hangs_up) {
  take_terminal(), count_signal(SIGHUP, 0), close(master), await_signals(1);
  expect_read(slave, "");
  FAILS(write(slave, "x", 1), EIO);
}
