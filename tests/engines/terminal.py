"""Runs a command on a terminal of 30 rows and 100 columns, and prints what it shows."""

import os
import pty
import sys
import termios

pid, master = pty.fork()
if pid == 0:
    termios.tcsetwinsize(0, (30, 100))
    os.execvp(sys.argv[1], sys.argv[1:])
try:
    while shown := os.read(master, 4096):
        os.write(1, shown)
except OSError:
    pass
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
