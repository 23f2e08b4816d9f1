// Appends records until its input ends, and prints the number of each once fsync has acknowledged it.
// Meanwhile it starts processes and programs, so that every part of the sandbox is at work.
#include "headers.h"
#include <poll.h>

static int fail(void) {
    perror("journal");
    return 1;
}

int main(int count, char **arguments) {
    char record[5000];
    for (int number = 0; count == 1 && poll(&(struct pollfd){0, POLLIN, 0}, 1, 0) == 0; number++) {
        int file = open("records", O_WRONLY | O_CREAT | O_APPEND, 0600), status;
        memset(record, number, sizeof record);
        for (ssize_t done = 0, part; done < (ssize_t)sizeof record; done += part)
            if ((part = write(file, record + done, sizeof record - done)) < 0) return fail();
        if (fsync(file) || close(file)) return fail();
        dprintf(1, "%d\n", number);
        pid_t child = fork();
        if (child == 0) execl(arguments[0], arguments[0], "again", NULL), _exit(fail());
        if (child < 0 || waitpid(child, &status, 0) != child) return fail();
        if (status) return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
    }
}
