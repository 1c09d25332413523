/* churn NETWORK PORT WORKERS ROUNDS: workers of different users fork one short-lived sender after
 * another, all on the same few source ports.
 *
 * Each sender has a destination address to itself, and prints "KIND ADDRESS PID UID" before it
 * sends. A "live" one waits for its connection; a "hasty" one closes its socket and exits at once.
 */
#include "net.h"

#include <sys/wait.h>

#define FIRST_PORT 20000
#define PORTS 16

static void send_once(union address to, int number)
{
    static const char *const kinds[] = {"live-tcp", "live-tcp", "hasty-tcp", "live-udp",
                                        "hasty-udp"};
    static const int types[] = {SOCK_STREAM, SOCK_STREAM, SOCK_STREAM | SOCK_NONBLOCK, SOCK_DGRAM,
                                SOCK_DGRAM};
    int kind = number % 5, fd = MUST(socket(AF_INET6, types[kind], 0));
    union address from = address("::", 0);
    char text[INET6_ADDRSTRLEN];

    /* A reset on close frees the port at once. */
    MUST(setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger)));
    for (int port = number; (from.v6.sin6_port = htons(FIRST_PORT + port % PORTS)) &&
                            bind(fd, &from.any, sizeof(from));
         port++)
        ;
    to.v6.sin6_addr.s6_addr16[7] = htons(number);
    dprintf(1, "%s %s %d %d\n", kinds[kind],
            inet_ntop(AF_INET6, &to.v6.sin6_addr, text, sizeof(text)), getpid(), getuid());
    if (types[kind] != SOCK_DGRAM) {
        (void)!connect(fd, &to.any, sizeof(to));
        return;
    }
    MUST(sendto(fd, "x", 1, 0, &to.any, sizeof(to)));
    if (kind == 3)
        usleep(10000);
}

int main(int argc, char **argv)
{
    int workers, rounds, status, failed = 0;

    if (argc != 5 || (workers = atoi(argv[3])) >= PORTS)
        errx(2, "usage: churn NETWORK PORT WORKERS ROUNDS");
    rounds = atoi(argv[4]);
    /* Every port has a history from the start. The first time that a UDP port changes hands within
     * milliseconds, nothing can tell; docs/senders.md states that limit. */
    for (int port = 0; port < PORTS; port++) {
        union address from = address("::", FIRST_PORT + port), to = address(argv[1], atoi(argv[2]));
        int fd = MUST(socket(AF_INET6, SOCK_DGRAM, 0));

        MUST(bind(fd, &from.any, sizeof(from)));
        MUST(sendto(fd, "x", 1, 0, &to.any, sizeof(to)));
        close(fd);
    }
    for (int worker = 0; worker < workers; worker++) {
        if (MUST(fork()))
            continue;
        MUST(setuid(1000 + worker));
        for (int round = 0; round < rounds; round++) {
            if (MUST(fork()) == 0) {
                send_once(address(argv[1], atoi(argv[2])), 0x1000 + worker * rounds + round);
                _exit(0);
            }
            MUST(wait(&status));
            failed |= status;
        }
        return failed != 0;
    }
    while (wait(&status) > 0)
        failed |= status;
    return failed != 0;
}
