// The backend of the relay race: answers every request with one file, by sendfile. It must cost
// little, because it shares a core with the load.
//
// usage: relay_origin PORT FILE
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/sendfile.h>
#include <unistd.h>

int main(int argc, char **argv) {
    if (argc != 3) return fprintf(stderr, "usage: relay_origin PORT FILE\n"), 2;
    struct sockaddr_in address = {AF_INET, htons(atoi(argv[1])), {htonl(INADDR_LOOPBACK)}, {0}};
    int file = open(argv[2], O_RDONLY), poller = epoll_create1(0), on = 1;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    long size = lseek(file, 0, SEEK_END);
    char head[64], request[4096];
    int head_len = sprintf(head, "HTTP/1.1 200 OK\r\nContent-Length: %ld\r\n\r\n", size);
    signal(SIGPIPE, SIG_IGN);
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    if (size < 0 || bind(listener, (void *)&address, sizeof address) || listen(listener, 65535))
        return perror("relay_origin"), 1;
    struct epoll_event events[256], watch = {EPOLLIN, {.fd = listener}};
    epoll_ctl(poller, EPOLL_CTL_ADD, listener, &watch);
    for (;;) {
        int ready = epoll_wait(poller, events, 256, -1);
        for (int i = 0; i < ready; i++) {
            int fd = events[i].data.fd;
            if (fd == listener) {
                watch.data.fd = accept(listener, 0, 0);
                epoll_ctl(poller, EPOLL_CTL_ADD, watch.data.fd, &watch);
                continue;
            }
            // A client has one small request open at a time, so a read is a request.
            long len = recv(fd, request, sizeof request, 0);
            if (len > 0) {
                off_t offset = 0;
                send(fd, head, head_len, MSG_MORE);
                while (offset < size && sendfile(fd, file, &offset, size - offset) > 0) {}
            }
            if (len <= 0 || memmem(request, len, "Connection: close", 17)) close(fd);
        }
    }
}
