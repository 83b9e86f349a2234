// An HTTP/1.1 load generator for loopback that is cheaper than the servers it loads: the kernel
// discards the bodies (MSG_TRUNC). Any status but 200, a wrong length, or a starved connection is
// fatal.
//
// usage: load PORT CONNECTIONS SECONDS SIZE PATH_FORMAT [FILES [DEPTH]]
//   %d in the format is a random number below FILES. DEPTH requests are pipelined at a time;
//   with 0, each request has a connection of its own.
// prints: responses, body bytes, seconds, 99th percentile latency in microseconds
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <time.h>
#include <unistd.h>

enum { SAMPLES = 1 << 22, MAX_DEPTH = 64, HEAD = 1536 };

struct client {
    int fd, awaited, head_len;
    long body_left;
    double asked, heard;
    char head[HEAD + 1];
};

static struct sockaddr_in server = {.sin_family = AF_INET};
static const char *path_format;
static long size, files = 1, depth = 1, responses, bytes;
static int poller;
static float latency[SAMPLES];

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

static void fail(const char *why) { fprintf(stderr, "load: %s\n", why), exit(1); }

static int by_value(const void *a, const void *b) {
    return (*(float *)a > *(float *)b) - (*(float *)a < *(float *)b);
}

static void dial(struct client *c) {
    struct epoll_event watch = {EPOLLIN, {.ptr = c}};
    int on = 1;
    c->fd = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(c->fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    if (connect(c->fd, (void *)&server, sizeof server)) fail("connect failed");
    epoll_ctl(poller, EPOLL_CTL_ADD, c->fd, &watch);
}

static void ask(struct client *c) {
    char path[256], requests[MAX_DEPTH * 512];
    int len = 0;
    c->heard = c->asked = now();
    if (!depth) dial(c);
    for (c->awaited = 0; c->awaited < (depth ? depth : 1); c->awaited++) {
        snprintf(path, sizeof path, path_format, (int)(random() % files));
        len += sprintf(requests + len,
            "GET %s HTTP/1.1\r\nHost: localhost\r\nUser-Agent: load/1.0\r\nAccept: */*\r\n"
            "Accept-Encoding: gzip, deflate, br, zstd\r\nAccept-Language: en-US,en;q=0.9\r\n%s\r\n",
            path, depth ? "" : "Connection: close\r\n");
    }
    if (send(c->fd, requests, len, MSG_NOSIGNAL) != len) fail("send failed");
}

// Counts up to `len` received bytes as body, and returns how many were.
static long take_body(struct client *c, long len) {
    if (len > c->body_left) len = c->body_left;
    bytes += len;
    if ((c->body_left -= len) == 0) {
        latency[responses++ % SAMPLES] = now() - c->asked;
        c->awaited--;
    }
    return len;
}

static void take_heads(struct client *c) {
    char *end;
    c->head[c->head_len] = 0;
    while (!c->body_left && (end = strstr(c->head, "\r\n\r\n"))) {
        char *length = strcasestr(c->head, "\r\ncontent-length:");
        if (!c->awaited || strncmp(c->head, "HTTP/1.1 200", 12)) fail("not the 200 that was due");
        if (!length || length > end || atol(length + 17) != size) fail("wrong Content-Length");
        c->body_left = size;
        long used = end + 4 - c->head;
        used += take_body(c, c->head_len - used);
        c->head_len -= used;
        memmove(c->head, c->head + used, c->head_len + 1);
    }
}

static void receive(struct client *c) {
    while (c->awaited) {
        long n = c->body_left ? recv(c->fd, 0, c->body_left, MSG_TRUNC | MSG_DONTWAIT)
                              : recv(c->fd, c->head + c->head_len, HEAD - c->head_len, MSG_DONTWAIT);
        if (n < 0 && errno == EAGAIN) return;
        if (n <= 0) fail("a response was cut short");
        c->heard = now();
        if (c->body_left) {
            take_body(c, n);
            if (c->body_left) return;
        } else {
            c->head_len += n;
            take_heads(c);
        }
    }
    if (!depth) close(c->fd);
    ask(c);
}

int main(int argc, char **argv) {
    if (argc < 6) fail("usage: load PORT CONNECTIONS SECONDS SIZE PATH_FORMAT [FILES [DEPTH]]");
    int count = atoi(argv[2]);
    struct client *clients = calloc(count, sizeof *clients);
    struct epoll_event events[256];
    server.sin_port = htons(atoi(argv[1]));
    server.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    size = atol(argv[4]);
    path_format = argv[5];
    if (argc > 6) files = atol(argv[6]);
    if (argc > 7 && (depth = atol(argv[7])) > MAX_DEPTH) fail("DEPTH is over 64");
    poller = epoll_create1(0);
    srandom(getpid());
    for (int i = 0; i < count && depth; i++) dial(&clients[i]);
    double start = now(), seconds = atof(argv[3]);
    for (int i = 0; i < count; i++) ask(&clients[i]);
    while (now() - start < seconds) {
        int ready = epoll_wait(poller, events, 256, 100);
        for (int i = 0; i < ready; i++) receive(events[i].data.ptr);
    }
    for (int i = 0; i < count; i++)
        if (now() - clients[i].heard > 0.9) fail("a connection starved");
    seconds = now() - start;
    long kept = responses < SAMPLES ? responses : SAMPLES;
    qsort(latency, kept, sizeof *latency, by_value);
    printf("%ld %ld %.4f %.0f\n", responses, bytes, seconds, latency[kept * 99 / 100] * 1e6);
}
