// What the test programs share.
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (dprintf(2, "line %d: %s (errno %d)\n", __LINE__, #condition, errno), _exit(99)))
#define FAILS(call, error) CHECK((call) == -1 && errno == (error))
