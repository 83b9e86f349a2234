// Preloaded into nginx, which never syncs an upload, to make its rename as durable as pagepass's:
// the file is synced before, and its directory after.
#define _GNU_SOURCE
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static int sync_path(const char *path) {
    int fd = open(path, O_RDONLY), result = fsync(fd);
    close(fd);
    return result;
}

int rename(const char *from, const char *to) {
    return sync_path(from) || renameat(AT_FDCWD, from, AT_FDCWD, to) ? -1 : sync_path(dirname(strdupa(to)));
}
