/* flood tcp|udp IP PORT PORTS COUNT [PAUSE_MS]: opens new flows, each from a socket of its own,
 * going round PORTS ports from PORT. It ends after COUNT flows or a minute. */
#include "net.h"

/* Sockets stay open for this many flows, so that most can be looked up. */
#define KEPT 900

int main(int argc, char **argv)
{
    int kept[KEPT], is_tcp;

    if (argc != 6 && argc != 7)
        errx(2, "usage: flood tcp|udp IP PORT PORTS COUNT [PAUSE_MS]");
    is_tcp = !strcmp(argv[1], "tcp");
    alarm(60);
    for (int i = 0; i < atoi(argv[5]); i++) {
        union address to = address(argv[2], atoi(argv[3]) + i % atoi(argv[4]));
        int *fd = &kept[i % KEPT];

        if (i >= KEPT)
            close(*fd);
        *fd = MUST(socket(to.any.sa_family, is_tcp ? SOCK_STREAM | SOCK_NONBLOCK : SOCK_DGRAM, 0));
        if (is_tcp)
            (void)connect(*fd, &to.any, sizeof(to));
        else
            MUST(sendto(*fd, "x", 1, 0, &to.any, sizeof(to)));
        if (argc == 7)
            usleep(1000 * atoi(argv[6]));
    }
    return 0;
}
