/* stream tcp|udp IP PORT BYTES COUNT PAUSE_MS: sends COUNT messages of BYTES over one socket. */
#include "net.h"

int main(int argc, char **argv)
{
    static char message[1 << 20];
    union address to;
    int fd;

    if (argc != 7 || atoi(argv[4]) > (int)sizeof(message))
        errx(2, "usage: stream tcp|udp IP PORT BYTES COUNT PAUSE_MS");
    to = address(argv[2], atoi(argv[3]));
    fd = MUST(socket(to.any.sa_family, strcmp(argv[1], "tcp") ? SOCK_DGRAM : SOCK_STREAM, 0));
    MUST(connect(fd, &to.any, sizeof(to)));
    for (int left = atoi(argv[5]); left; left--) {
        MUST(send(fd, message, atoi(argv[4]), 0));
        usleep(1000 * atoi(argv[6]));
    }
    return 0;
}
