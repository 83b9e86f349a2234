// One writer of a 5 Mbit/s stream and its viewers, on loopback. Each write begins with the time.
// PROBES of the viewers read the bytes to find those times; for the others, the kernel discards
// them (MSG_TRUNC). STALLED more viewers never read.
//
// usage: live_load put|icecast|append|hls PORT ROOT VIEWERS PROBES STALLED WRITES_A_SECOND SECONDS PID
// prints: bytes written, bytes that the poorest viewer and that all viewers got, CPU seconds of
// PID, and the median and 99th percentile of the delay in seconds
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <time.h>
#include <unistd.h>

enum { RATE = 625000, PACKET = 188, STAMP = 16, SAMPLES = 1 << 22, MOST_VIEWERS = 10000 };
static const char MAGIC[8] = "Gstamped";

static struct viewer {
    int fd;
    long got;
    char carried[STAMP - 1];
} viewers[MOST_VIEWERS];
static const char *mode, *root;
static int port, count, per_second, sink;
static atomic_long written;
static float delays[SAMPLES];

static double read_clock(clockid_t clock) {
    struct timespec t;
    clock_gettime(clock, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

static double now(void) { return read_clock(CLOCK_MONOTONIC); }
static int is(const char *name) { return !strcmp(mode, name); }

static void check(int is_fine, const char *what) {
    if (!is_fine) perror(what), exit(1);
}

static int dial(void) {
    struct sockaddr_in server = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
    int fd = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    check(!connect(fd, (void *)&server, sizeof server), "connect");
    return fd;
}

static int create(const char *name) {
    unlink(name);
    return open(name, O_WRONLY | O_CREAT, 0644);
}

// The best that HLS can do: every viewer asks for the playlist and the segment the moment it exists.
static void end_segment(long number) {
    char name[32], requests[128];
    sprintf(name, "%ld.ts", number % 4);
    check(!rename("next", name), "rename");
    close(sink);
    sink = create("next");
    const char *form = "GET /index.m3u8 HTTP/1.1\r\nHost: a\r\n\r\nGET /%s HTTP/1.1\r\nHost: a\r\n\r\n";
    int len = sprintf(requests, form, name);
    for (int i = 0; i < count; i++) check(write(viewers[i].fd, requests, len) == len, "request");
}

static void *write_stream(void *unused) {
    static char buffer[RATE + 64];
    int len = RATE / per_second / PACKET * PACKET;
    int head = is("put") ? sprintf(buffer, "%x\r\n", len) : 0, all = head + len + (head ? 2 : 0);
    memcpy(buffer + head, MAGIC, sizeof MAGIC);
    memcpy(buffer + head + len, "\r\n", 2);
    double start = now();
    for (long n = 1;; n++) {
        double rest = start + (double)n / per_second - now();
        if (rest > 0) usleep(rest * 1e6);
        // When it was due, so that a server which holds up the writer is charged for that.
        double due = start + (double)n / per_second;
        memcpy(buffer + head + sizeof MAGIC, &due, sizeof due);
        check(write(sink, buffer, all) == all, "write");
        written += len;
        if (is("hls") && n % per_second == 0) end_segment(n / per_second);
    }
    return unused;
}

static int compare(const void *a, const void *b) {
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

int main(int argc, char **argv) {
    check(argc == 10, "usage");
    mode = argv[1], port = atoi(argv[2]), root = argv[3], count = atoi(argv[4]);
    int probes = atoi(argv[5]), stalled = atoi(argv[6]), poller = epoll_create1(0);
    per_second = atoi(argv[7]);
    clockid_t server;
    check(count + stalled <= MOST_VIEWERS && !chdir(root), root);
    check(!clock_getcpuclockid(atoi(argv[9]), &server), "the server's clock");
    if (is("put") || is("icecast")) {
        // source:a-token-for-the-benchmark
        dprintf(sink = dial(),
                "PUT /live.ts HTTP/1.1\r\nHost: a\r\nContent-Type: video/mp2t\r\n%s"
                "Authorization: Basic c291cmNlOmEtdG9rZW4tZm9yLXRoZS1iZW5jaG1hcms=\r\n\r\n",
                is("put") ? "Transfer-Encoding: chunked\r\n" : "");
    } else {
        sink = create(is("hls") ? "next" : "live.log");
    }
    usleep(300000);
    for (int i = 0; i < count + stalled; i++) {
        viewers[i].fd = dial();
        const char *path = is("append") ? "live.log?follow" : "live.ts";
        if (!is("hls")) dprintf(viewers[i].fd, "GET /%s HTTP/1.1\r\nHost: a\r\n\r\n", path);
        struct epoll_event event = {EPOLLIN, {.u32 = i}};
        if (i < count) epoll_ctl(poller, EPOLL_CTL_ADD, viewers[i].fd, &event);
        if (is("icecast")) usleep(500); // Its listener's backlog is short.
    }
    pthread_t writer;
    pthread_create(&writer, NULL, write_stream, NULL);

    // Measuring begins and ends between two of HLS's bursts.
    double begin = now() + 1.7, end = begin + atof(argv[8]), cpu = -1;
    long samples = 0, before = 0;
    while (now() < end) {
        if (cpu < 0 && now() >= begin) {
            cpu = read_clock(server), before = written, samples = 0;
            for (int i = 0; i < count; i++) viewers[i].got = 0;
        }
        struct epoll_event events[256];
        for (int i = 0, ready = epoll_wait(poller, events, 256, 5); i < ready; i++) {
            static char buffer[STAMP + (1 << 20)];
            int index = events[i].data.u32, is_probe = (index + 1) % (count / probes) == 0;
            struct viewer *viewer = &viewers[index];
            long len = recv(viewer->fd, buffer + STAMP - 1, 1 << 20, is_probe ? 0 : MSG_TRUNC);
            check(len > 0, "a viewer was cut");
            viewer->got += len;
            if (!is_probe) continue;
            memcpy(buffer, viewer->carried, STAMP - 1);
            memcpy(viewer->carried, buffer + len, STAMP - 1);
            char *limit = buffer + len + sizeof MAGIC - 1, *at = buffer;
            for (double due; (at = memmem(at, limit - at, MAGIC, sizeof MAGIC)); at++) {
                memcpy(&due, at + sizeof MAGIC, sizeof due);
                if (samples < SAMPLES) delays[samples++] = now() - due;
            }
        }
    }
    cpu = read_clock(server) - cpu;
    long least = viewers[0].got, all = 0;
    for (int i = 0; i < count; i++) {
        all += viewers[i].got;
        if (viewers[i].got < least) least = viewers[i].got;
    }
    check(samples > 0, "no viewer got the stream");
    qsort(delays, samples, sizeof *delays, compare);
    printf("%ld %ld %ld %f %f %f\n", written - before, least, all, cpu, delays[samples / 2],
           delays[samples * 99 / 100]);
}
