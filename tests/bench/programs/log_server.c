/* log_server PORT ring|file PATH: a UDP server that logs each datagram whose first byte is 'B'.
 * On SIGTERM it prints how many it got of those and of others, and how many its socket dropped. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <linux/sock_diag.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>

#include "../../../dom0-agent/ring/include/xf_ring.h"

#define BATCH 256

static volatile sig_atomic_t is_ending;

static void end(int signal)
{
    is_ending = signal;
}

static int listen_on(int port)
{
    struct sockaddr_in6 own = {.sin6_family = AF_INET6, .sin6_port = htons(port)};
    struct timeval patience = {.tv_usec = 100000};
    int fd = socket(AF_INET6, SOCK_DGRAM, 0), bytes = 16 << 20;

    if (setsockopt(fd, SOL_SOCKET, SO_RCVBUFFORCE, &bytes, sizeof(bytes)) ||
        setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience)) ||
        bind(fd, (struct sockaddr *)&own, sizeof(own)))
        err(1, "cannot listen");
    return fd;
}

static size_t compose(char *line, const char *date, const struct in6_addr *client)
{
    char *at = stpcpy(stpcpy(line, date), " client ");

    if (IN6_IS_ADDR_V4MAPPED(client))
        inet_ntop(AF_INET, &client->s6_addr[12], at, INET6_ADDRSTRLEN);
    else
        inet_ntop(AF_INET6, client, at, INET6_ADDRSTRLEN);
    return stpcpy(strchr(at, 0), " exceeded request rate limit\n") - line;
}

int main(int argc, char **argv)
{
    static struct sockaddr_in6 clients[BATCH];
    static struct iovec payloads[BATCH], records[BATCH];
    static struct mmsghdr messages[BATCH];
    static char first_bytes[BATCH], lines[BATCH][128], date[32];
    struct xf_ring *ring;
    struct xf_ring_writer *writer = NULL;
    FILE *file = NULL;
    long unwanted = 0, good = 0;

    if (argc != 4)
        errx(2, "usage: log_server PORT ring|file PATH");
    if (strcmp(argv[2], "ring")
            ? !(file = fopen(argv[3], "a"))
            : xf_ring_open(argv[3], NULL, &ring) || xf_ring_writer_open(ring, &writer))
        errx(1, "cannot open %s", argv[3]);
    signal(SIGTERM, end);
    int fd = listen_on(atoi(argv[1]));
    for (int at = 0; at < BATCH; at++) {
        payloads[at] = (struct iovec){&first_bytes[at], 1};
        messages[at].msg_hdr = (struct msghdr){
            .msg_name = &clients[at],
            .msg_namelen = sizeof(clients[at]),
            .msg_iov = &payloads[at],
            .msg_iovlen = 1,
        };
    }
    for (int count;
         (count = recvmmsg(fd, messages, BATCH, MSG_WAITFORONE, NULL)) > 0 || !is_ending;) {
        time_t now = time(NULL);
        struct tm parts;
        int logged = 0;

        strftime(date, sizeof(date), "%F %T", localtime_r(&now, &parts));
        for (int at = 0; at < count; at++) {
            if (first_bytes[at] != 'B') {
                good++;
                continue;
            }
            size_t length = compose(lines[logged], date, &clients[at].sin6_addr);
            records[logged] = (struct iovec){lines[logged], length};
            logged++;
        }
        unwanted += logged;
        if (logged && writer)
            xf_ring_write_batch(writer, records, logged, 0);
        else if (logged && writev(fileno(file), records, logged) < 0)
            err(1, "cannot log");
    }
    unsigned memory[SK_MEMINFO_VARS];
    socklen_t size = sizeof(memory);
    if (getsockopt(fd, SOL_SOCKET, SO_MEMINFO, memory, &size))
        err(1, "cannot count the drops");
    printf("{\"unwanted\": %ld, \"good\": %ld, \"overflowed\": %u}\n", unwanted, good,
           memory[SK_MEMINFO_DROPS]);
    return 0;
}
