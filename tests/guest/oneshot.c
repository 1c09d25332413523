/* oneshot KIND IP PORT PORTS COUNT PAUSE_US: sends COUNT packets, going round PORTS ports from
 * PORT, most kinds from a socket that is closed at once. All users share the source port of the
 * kinds that bind. A packet's DSCP is the last digit of its user's id, so that the receiver can
 * tell whose it is. */
#include "net.h"

#include <errno.h>
#include <netinet/udp.h>

#define SHARED_PORT 6999

static union address to;

static int open_socket(int type)
{
    int fd = MUST(socket(to.any.sa_family, type | SOCK_NONBLOCK, 0)), class = getuid() % 10 << 2;

    if (to.any.sa_family == AF_INET)
        MUST(setsockopt(fd, IPPROTO_IP, IP_TOS, &class, sizeof(class)));
    else
        MUST(setsockopt(fd, IPPROTO_IPV6, IPV6_TCLASS, &class, sizeof(class)));
    return fd;
}

static int post(int fd)
{
    MUST(sendto(fd, "x", 1, 0, &to.any, sizeof(to)));
    return fd;
}

static int bound(int fd)
{
    union address own = address(to.any.sa_family == AF_INET ? "0.0.0.0" : "::", SHARED_PORT);

    while (bind(fd, &own.any, sizeof(own)))
        if (errno != EADDRINUSE || usleep(100))
            err(1, "bind");
    return fd;
}

static void datagram(void)
{
    close(post(open_socket(SOCK_DGRAM)));
}

/* The guest's kernel cuts it into three fragments. */
static void fragmented(void)
{
    static const char bytes[4000];
    int fd = open_socket(SOCK_DGRAM);

    MUST(sendto(fd, bytes, sizeof(bytes), 0, &to.any, sizeof(to)));
    close(fd);
}

/* The guest's kernel makes two datagrams of each call's bytes, so every other call does nothing. */
static void segmented(void)
{
    static int calls;
    int fd, size = 1;

    if (calls++ % 2)
        return;
    fd = open_socket(SOCK_DGRAM);
    MUST(setsockopt(fd, SOL_UDP, UDP_SEGMENT, &size, sizeof(size)));
    MUST(sendto(fd, "xy", 2, 0, &to.any, sizeof(to)));
    close(fd);
}

static void syn(void)
{
    int fd = open_socket(SOCK_STREAM);

    (void)!connect(fd, &to.any, sizeof(to));
    close(fd);
}

/* It takes the port as soon as another user has closed it. */
static void handed_port(void)
{
    close(post(bound(open_socket(SOCK_DGRAM))));
}

/* It keeps its socket, while other users have the port too. */
static void shared_port(void)
{
    static int fd;

    if (!fd) {
        fd = open_socket(SOCK_DGRAM);
        MUST(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &fd, sizeof(fd)));
        bound(fd);
    }
    post(fd);
}

/* It keeps its socket too, which gives up its port after each datagram. */
static void disconnected(void)
{
    static int fd;

    fd = post(fd ?: open_socket(SOCK_DGRAM));
    MUST(connect(fd, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr)));
}

int main(int argc, char **argv)
{
    static const struct kind kinds[] = {KIND(datagram),    KIND(fragmented),  KIND(segmented),
                                        KIND(syn),         KIND(handed_port), KIND(shared_port),
                                        KIND(disconnected)};

    alarm(600);
    for (size_t i = 0; argc == 7 && i < sizeof(kinds) / sizeof(*kinds); i++) {
        if (strcmp(argv[1], kinds[i].name))
            continue;
        for (int sent = 0; sent < atoi(argv[5]); sent++) {
            to = address(argv[2], atoi(argv[3]) + sent % atoi(argv[4]));
            kinds[i].send();
            if (atoi(argv[6]))
                usleep(atoi(argv[6]));
        }
        return 0;
    }
    errx(2, "usage: oneshot KIND IP PORT PORTS COUNT PAUSE_US");
}
