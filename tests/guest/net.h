/* What the guest's test programs share. */
#pragma once
#define _GNU_SOURCE

#include <arpa/inet.h>
#include <err.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define INHERITED_FD 9
#define MUST(call) must((call), #call)

static inline long must(long result, const char *call)
{
    if (result < 0)
        err(1, "%s", call);
    return result;
}

union address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

static inline union address address(const char *ip, int port)
{
    union address a = {.v6 = {.sin6_family = AF_INET6, .sin6_port = htons(port)}};

    if (inet_pton(AF_INET, ip, &a.v4.sin_addr) == 1)
        a.v4.sin_family = AF_INET;
    else if (inet_pton(AF_INET6, ip, &a.v6.sin6_addr) != 1)
        errx(2, "bad address %s", ip);
    return a;
}

/* Whatever the socket is bound to. */
static inline void send_from(const char *ipv4, int fd, union address to)
{
    union {
        struct cmsghdr header;
        char room[CMSG_SPACE(sizeof(struct in_pktinfo))];
    } control = {.header = {.cmsg_len = CMSG_LEN(sizeof(struct in_pktinfo)),
                            .cmsg_level = IPPROTO_IP,
                            .cmsg_type = IP_PKTINFO}};
    struct in_pktinfo source = {.ipi_spec_dst = address(ipv4, 0).v4.sin_addr};

    memcpy(CMSG_DATA(&control.header), &source, sizeof(source));
    MUST(sendmsg(
        fd,
        &(struct msghdr){&to, sizeof(to), &(struct iovec){"x", 1}, 1, &control, sizeof(control), 0},
        0));
}

/* A way to send, which a program's first argument names. */
struct kind {
    const char *name;
    void (*send)(void);
};

#define KIND(name)                                                                                 \
    {                                                                                              \
#name, name                                                                                \
    }
