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
