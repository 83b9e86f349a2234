// load.c under TLS 1.3, with one cipher and one key exchange so that every server does the same
// sums: AES-128-GCM and X25519. Each connection makes a full handshake; none resumes.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <openssl/ssl.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { MAX_FD = 4096, MAX_REQUEST = 512 };

static struct session {
    SSL *ssl;
    int unsent_len;
    char unsent[MAX_REQUEST]; // The request, until the handshake lets it go.
} sessions[MAX_FD];

static SSL *new_ssl(int fd) {
    static SSL_CTX *context;
    if (!context) {
        context = SSL_CTX_new(TLS_client_method());
        SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
        SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256");
        SSL_CTX_set1_groups_list(context, "X25519");
        SSL_CTX_set_read_ahead(context, 1);
        SSL_CTX_set_default_read_buffer_len(context, 256 << 10);
    }
    SSL *ssl = SSL_new(context);
    fcntl(fd, F_SETFL, O_NONBLOCK);
    SSL_set_fd(ssl, fd);
    SSL_set_tlsext_host_name(ssl, "localhost");
    SSL_set_connect_state(ssl);
    return ssl;
}

// Turns OpenSSL's result into that of a system call.
static long as_syscall(struct session *s, int result) {
    if (result > 0) return result;
    errno = SSL_get_error(s->ssl, result) == SSL_ERROR_WANT_READ ? EAGAIN : EPROTO;
    return -1;
}

static long send_unsent(struct session *s) {
    long sent = as_syscall(s, SSL_write(s->ssl, s->unsent, s->unsent_len));
    if (sent > 0) s->unsent_len = 0;
    return sent;
}

static long tls_send(int fd, const char *request, int len) {
    if (fd >= MAX_FD || len > MAX_REQUEST) return -1;
    struct session *s = &sessions[fd];
    if (!s->ssl) s->ssl = new_ssl(fd);
    memcpy(s->unsent, request, s->unsent_len = len);
    return send_unsent(s) < 0 && errno != EAGAIN ? -1 : len;
}

// With no buffer it discards, and leaves nothing in OpenSSL that epoll would not report.
static long tls_recv(int fd, char *buffer, long len) {
    static char discarded[16384];
    struct session *s = &sessions[fd];
    if (s->unsent_len && send_unsent(s) < 0) return -1;
    if (buffer) return as_syscall(s, SSL_read(s->ssl, buffer, len));
    long total = 0, got = 0;
    while (total < len && got >= 0) {
        long most = len - total < 16384 ? len - total : 16384;
        if ((got = as_syscall(s, SSL_read(s->ssl, discarded, most))) > 0) total += got;
    }
    return total ? total : -1;
}

static int tls_close(int fd) {
    SSL_free(sessions[fd].ssl);
    sessions[fd].ssl = 0;
    return close(fd);
}

#define send(fd, bytes, len, flags) tls_send(fd, bytes, len)
#define recv(fd, buffer, len, flags) tls_recv(fd, buffer, len)
#define close(fd) tls_close(fd)
#include "load.c"
