/* Preloaded into a process, it reports each fsync and fdatasync to the recorder in disk.py,
   and waits for its answer before the call goes ahead. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

static int reported(const char *call, int descriptor) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, getenv("SYNC_RECORDER"), sizeof address.sun_path - 1);
    int recorder = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    char answer;
    if (connect(recorder, (struct sockaddr *)&address, sizeof address)) abort();
    dprintf(recorder, "/proc/%d/fd/%d\n", getpid(), descriptor);
    if (TEMP_FAILURE_RETRY(read(recorder, &answer, 1)) != 1) abort();
    close(recorder);
    return ((int (*)(int))dlsym(RTLD_NEXT, call))(descriptor);
}

int fsync(int descriptor) { return reported("fsync", descriptor); }

int fdatasync(int descriptor) { return reported("fdatasync", descriptor); }
