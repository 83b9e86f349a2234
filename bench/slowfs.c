// A FUSE file system with one large file, /cold.bin, that takes 20 ms over every open and read and
// lets the kernel keep nothing: a disk that is always cold.
//
// usage: slowfs MOUNTPOINT [FUSE OPTIONS]
#define FUSE_USE_VERSION 31
#include <errno.h>
#include <fuse.h>
#include <string.h>
#include <unistd.h>

enum { DELAY_US = 20000, SIZE = 1 << 30 };

static int status_of(const char *path, struct stat *status, struct fuse_file_info *file) {
    (void)file;
    if (!strcmp(path, "/")) *status = (struct stat){.st_mode = S_IFDIR | 0755, .st_nlink = 2};
    else if (strcmp(path, "/cold.bin")) return -ENOENT;
    else *status = (struct stat){.st_mode = S_IFREG | 0644, .st_nlink = 1, .st_size = SIZE};
    return 0;
}

static int open_slowly(const char *path, struct fuse_file_info *file) {
    (void)path, (void)file;
    usleep(DELAY_US);
    return 0;
}

static int read_slowly(const char *path, char *into, size_t len, off_t offset, struct fuse_file_info *file) {
    (void)path, (void)file;
    usleep(DELAY_US);
    if (offset >= SIZE) return 0;
    if (len > (size_t)(SIZE - offset)) len = SIZE - offset;
    memset(into, 'x', len);
    return len;
}

int main(int argc, char **argv) {
    struct fuse_operations calls = {.getattr = status_of, .open = open_slowly, .read = read_slowly};
    return fuse_main(argc, argv, &calls, NULL);
}
