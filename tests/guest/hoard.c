/* hoard PROCESSES SOCKETS: starts that many idle processes, and spreads that many connected TCP
 * sockets over them, two at a time, all on loopback. Prints "ready" when they are there. */
#include "net.h"

#include <sys/resource.h>

int main(int argc, char **argv)
{
    union address at = address("127.0.0.1", 0);
    socklen_t size = sizeof(at);
    int listener, processes, pairs, ready[2];
    char byte = 0;

    if (argc != 3)
        errx(2, "usage: hoard PROCESSES SOCKETS");
    processes = atoi(argv[1]);
    pairs = atoi(argv[2]) / 2;
    /* Only root may, and others get by with fewer. */
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){65536, 65536});
    listener = MUST(socket(AF_INET, SOCK_STREAM, 0));
    MUST(bind(listener, &at.any, size));
    MUST(listen(listener, 1));
    MUST(getsockname(listener, &at.any, &size));
    MUST(pipe(ready));
    for (long i = 0; i < processes; i++) {
        if (MUST(fork())) {
            MUST(read(ready[0], &byte, 1));
            continue;
        }
        for (int left = (i + 1) * pairs / processes - i * pairs / processes; left; left--) {
            MUST(connect(MUST(socket(AF_INET, SOCK_STREAM, 0)), &at.any, size));
            MUST(accept(listener, NULL, NULL));
        }
        MUST(write(ready[1], &byte, 1));
        close(listener);
        close(ready[0]);
        close(ready[1]);
        return pause();
    }
    close(listener);
    puts("ready");
    return 0;
}
