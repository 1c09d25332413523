/* client IP PORT COUNT PAUSE_MS [SPREAD]: opens one connection after another until COUNT or
 * SIGTERM, and prints how many were opened, refused, and lost. One that needed a second SYN counts
 * as lost. With SPREAD it goes round that many IPv4 hosts, and that many ports. */
#include "net.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <signal.h>

int main(int argc, char **argv)
{
    int opened = 0, refused = 0, lost = 0;
    /* The second SYN leaves after a second, and waiting longer would change no count. */
    struct timeval patience = {1, 250000};
    union address to;
    sigset_t stop, pending;

    if (argc != 5 && argc != 6)
        errx(2, "usage: client IP PORT COUNT PAUSE_MS [SPREAD]");
    to = address(argv[1], atoi(argv[2]));
    sigemptyset(&stop);
    sigaddset(&stop, SIGTERM);
    sigprocmask(SIG_BLOCK, &stop, NULL);
    for (int left = atoi(argv[3]); left && !sigpending(&pending) && !sigismember(&pending, SIGTERM);
         left--) {
        int fd = MUST(socket(to.any.sa_family, SOCK_STREAM, 0)), error;
        struct tcp_info info;
        socklen_t size = sizeof(info);

        if (argc == 6) {
            to = address(argv[1], atoi(argv[2]) + left % 2 * (left / 2 % atoi(argv[5])));
            to.v4.sin_addr.s_addr += htonl(!(left % 2) * (left / 2 % atoi(argv[5])));
        }
        MUST(setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience)));
        error = connect(fd, &to.any, sizeof(to)) ? errno : 0;
        MUST(getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size));
        if (error == ECONNREFUSED)
            refused++;
        else if (error || info.tcpi_total_retrans)
            lost++;
        else
            opened++;
        close(fd);
        usleep(1000 * atoi(argv[4]));
    }
    printf("{\"opened\": %d, \"refused\": %d, \"lost\": %d}\n", opened, refused, lost);
    return 0;
}
