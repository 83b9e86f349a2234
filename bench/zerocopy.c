// Sends 1 MiB buffers over loopback TCP in one of four ways, and prints the CPU microseconds per
// MiB of the sender and of the receiver, and the share of bytes that the receiver could map.
//
// usage: zerocopy (send | msg-zerocopy | uring-zerocopy | zerocopy-receive) MIB
// build: gcc -O2 zerocopy.c -luring
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <liburing.h>
#include <linux/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MIB = 1 << 20 };

static _Alignas(4096) char buffer[MIB];

static long must(long result, const char *what) {
    if (result < 0) perror(what), exit(1);
    return result;
}

static double cpu_us(int who) {
    struct rusage used;
    getrusage(who, &used);
    return (used.ru_utime.tv_sec + used.ru_stime.tv_sec) * 1e6 + used.ru_utime.tv_usec + used.ru_stime.tv_usec;
}

static long send_lent(int fd, char *bytes, long len) {
    char control[128];
    struct msghdr report = {.msg_control = control, .msg_controllen = sizeof control};
    while (recvmsg(fd, &report, MSG_ERRQUEUE) == 0) report.msg_controllen = sizeof control;
    long sent = send(fd, bytes, len, MSG_ZEROCOPY);
    return sent < 0 && errno == ENOBUFS ? 0 : sent;
}

static long send_by_ring(struct io_uring *ring, int fd, char *bytes, long len) {
    io_uring_prep_send_zc(io_uring_get_sqe(ring), fd, bytes, len, MSG_WAITALL, 0);
    io_uring_submit(ring);
    for (struct io_uring_cqe *done; io_uring_wait_cqe(ring, &done) == 0;) {
        long result = done->res, is_notice = done->flags & IORING_CQE_F_NOTIF;
        io_uring_cqe_seen(ring, done);
        if (!is_notice) return errno = -result, result;
    }
    return -1;
}

static void produce(int fd, const char *way, long count) {
    struct io_uring ring;
    int on = 1, by_ring = !strcmp(way, "uring-zerocopy"), lends = !by_ring && strcmp(way, "send");
    if (by_ring) must(io_uring_queue_init(64, &ring, 0), "io_uring");
    if (lends) must(setsockopt(fd, SOL_SOCKET, SO_ZEROCOPY, &on, sizeof on), "SO_ZEROCOPY");
    memset(buffer, 7, MIB);
    for (long sent = 0; sent < count * MIB;) {
        char *rest = buffer + sent % MIB;
        long len = MIB - sent % MIB;
        sent += must(by_ring ? send_by_ring(&ring, fd, rest, len)
                     : lends ? send_lent(fd, rest, len) : send(fd, rest, len, 0), "send");
    }
}

// Returns the bytes that were mapped and not copied.
static long consume(int fd, int maps, long len) {
    char *window = mmap(0, MIB, PROT_READ, MAP_SHARED, fd, 0);
    long mapped = 0;
    while (len > 0) {
        struct tcp_zerocopy_receive asked = {.address = (long)window, .length = MIB};
        socklen_t size = sizeof asked;
        if (maps) {
            poll(&(struct pollfd){fd, POLLIN, 0}, 1, -1);
            must(getsockopt(fd, IPPROTO_TCP, TCP_ZEROCOPY_RECEIVE, &asked, &size), "map");
            mapped += asked.length, len -= asked.length;
            if (asked.length && !asked.recv_skip_hint) continue;
        }
        long most = asked.recv_skip_hint && asked.recv_skip_hint < MIB ? asked.recv_skip_hint : MIB;
        long got = must(recv(fd, buffer, most, 0), "recv");
        if (!got) fprintf(stderr, "the stream ended early\n"), exit(1);
        len -= got;
    }
    return mapped;
}

int main(int argc, char **argv) {
    if (argc != 3) return fprintf(stderr, "usage: zerocopy WAY MIB\n"), 2;
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}};
    socklen_t size = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), sender = socket(AF_INET, SOCK_STREAM, 0);
    long count = atol(argv[2]);
    must(bind(listener, (void *)&address, size), "bind");
    listen(listener, 1);
    getsockname(listener, (void *)&address, &size);
    must(connect(sender, (void *)&address, size), "connect");
    if (!fork()) return produce(sender, argv[1], count), 0;
    close(sender);
    long mapped = consume(accept(listener, 0, 0), !strcmp(argv[1], "zerocopy-receive"), count * MIB);
    wait(0);
    printf("%.1f %.1f %.2f\n", cpu_us(RUSAGE_CHILDREN) / count, cpu_us(RUSAGE_SELF) / count,
           (double)mapped / MIB / count);
}
