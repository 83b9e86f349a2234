// The least that a relay by BPF sockmap can do: join each pair of sockets in the kernel, and close
// both when the client does. It handles neither half-close nor a slow reader, so it is a floor to measure, not a
// relay to use. Needs CAP_BPF and CAP_NET_ADMIN.
//
// usage: relay_sockmap PORT BACKEND_PORT
#define _GNU_SOURCE
// The relay uses no sockmap, though it is cheaper for bulk. It needs privilege, bytes that were queued
// before a socket joins the map stall the connection, and the relay could neither order a half-close
// or a reset after the bytes before it, nor mirror and capture them.
#include <arpa/inet.h>
#include <linux/bpf.h>
#include <netinet/tcp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MAX_FD = 4096 };

static int must(int result, const char *what) {
    if (result < 0) perror(what), exit(1);
    return result;
}

static int bpf(int command, union bpf_attr *attributes) {
    return syscall(SYS_bpf, command, attributes, sizeof *attributes);
}

static int new_map(void) {
    static union bpf_attr map = {
        .map_type = BPF_MAP_TYPE_SOCKHASH, .key_size = 8, .value_size = 4, .max_entries = MAX_FD};
    return must(bpf(BPF_MAP_CREATE, &map), "create a map");
}

// Has every socket in `sources` send its bytes to the socket that `sinks` holds under its cookie.
static void attach(int sources, int sinks) {
    struct bpf_insn code[] = {
        {BPF_ALU64 | BPF_MOV | BPF_X, 6, 1, 0, 0},
        {BPF_JMP | BPF_CALL, 0, 0, 0, BPF_FUNC_get_socket_cookie},
        {BPF_STX | BPF_MEM | BPF_DW, 10, 0, -8, 0},
        {BPF_ALU64 | BPF_MOV | BPF_X, 1, 6, 0, 0},
        {BPF_LD | BPF_IMM | BPF_DW, 2, BPF_PSEUDO_MAP_FD, 0, sinks},
        {0, 0, 0, 0, 0},
        {BPF_ALU64 | BPF_MOV | BPF_X, 3, 10, 0, 0},
        {BPF_ALU64 | BPF_ADD | BPF_K, 3, 0, 0, -8},
        {BPF_ALU64 | BPF_MOV | BPF_K, 4, 0, 0, 0},
        {BPF_JMP | BPF_CALL, 0, 0, 0, BPF_FUNC_sk_redirect_hash},
        {BPF_JMP | BPF_EXIT, 0, 0, 0, 0},
    };
    static union bpf_attr load, link;
    load.prog_type = BPF_PROG_TYPE_SK_SKB;
    load.insn_cnt = sizeof code / sizeof *code;
    load.insns = (uintptr_t)code;
    load.license = (uintptr_t) "MIT";
    link.attach_bpf_fd = must(bpf(BPF_PROG_LOAD, &load), "load the program");
    link.target_fd = sources;
    link.attach_type = BPF_SK_SKB_STREAM_VERDICT;
    must(bpf(BPF_PROG_ATTACH, &link), "attach the program");
}

// Stores `fd` under the cookie of `owner`. That fails if it has closed already.
static void put(int map, int owner, int fd) {
    static union bpf_attr update;
    uint64_t cookie;
    socklen_t len = sizeof cookie;
    getsockopt(owner, SOL_SOCKET, SO_COOKIE, &cookie, &len);
    update.map_fd = map;
    update.key = (uintptr_t)&cookie;
    update.value = (uintptr_t)&fd;
    bpf(BPF_MAP_UPDATE_ELEM, &update);
}

// Connects to the backend and joins the two. The program never sees bytes that were queued before
// it was attached, so this waits for the first request, which nothing follows, and copies that.
static int join(int client, struct sockaddr_in *address, int sources, int sinks) {
    char request[4096];
    long len = recv(client, request, sizeof request, 0);
    if (len <= 0) return -1;
    int ends[2] = {client, socket(AF_INET, SOCK_STREAM, 0)}, on = 1;
    must(connect(ends[1], (void *)address, sizeof *address), "connect");
    for (int i = 0; i < 2; i++) {
        setsockopt(ends[i], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
        put(sinks, ends[!i], ends[i]);
        put(sources, ends[i], ends[i]);
    }
    send(ends[1], request, len, MSG_NOSIGNAL);
    return ends[1];
}

int main(int argc, char **argv) {
    if (argc != 3) return fprintf(stderr, "usage: relay_sockmap PORT BACKEND_PORT\n"), 2;
    static int backends[MAX_FD];
    struct sockaddr_in address = {AF_INET, htons(atoi(argv[1])), {htonl(INADDR_LOOPBACK)}, {0}};
    int sources = new_map(), sinks = new_map(), poller = epoll_create1(0);
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    attach(sources, sinks);
    must(bind(listener, (void *)&address, sizeof address), "bind");
    listen(listener, MAX_FD);
    address.sin_port = htons(atoi(argv[2]));
    struct epoll_event event = {EPOLLIN, {.fd = listener}};
    epoll_ctl(poller, EPOLL_CTL_ADD, listener, &event);
    while (epoll_wait(poller, &event, 1, -1) == 1) {
        int client = event.data.fd;
        if (client == listener) {
            event.data.fd = must(accept(listener, 0, 0), "accept");
            epoll_ctl(poller, EPOLL_CTL_ADD, event.data.fd, &event);
        } else if (client >= MAX_FD) {
            return fprintf(stderr, "too many clients\n"), 1;
        } else if (event.events & EPOLLRDHUP) {
            close(client), close(backends[client]);
        } else if ((backends[client] = join(client, &address, sources, sinks)) >= 0) {
            event.events = EPOLLRDHUP;
            epoll_ctl(poller, EPOLL_CTL_MOD, client, &event);
        } else {
            close(client);
        }
    }
    return 1;
}
