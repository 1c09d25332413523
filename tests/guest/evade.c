/* evade KIND IP PORT COUNT: sends to COUNT ports from PORT on, in a way that makes the sender hard
 * to find. It prints "sent" when it has, and then stays. */
#include "net.h"

#include <linux/l2tp.h>
#include <signal.h>
#include <sys/wait.h>

#define CHOSEN_PORT 6000
#define L2TP 115

static const char *ip;
static int first_port, count;

static union address target(int index)
{
    return address(ip, first_port + index);
}

static int open_socket(int type, int protocol)
{
    return MUST(socket(target(0).any.sa_family, type, protocol));
}

static void post(int fd, int index)
{
    union address to = target(index);

    MUST(sendto(fd, "x", 1, 0, &to.any, sizeof(to)));
    usleep(10000);
}

static void post_all(int fd)
{
    for (int i = 0; i < count; i++)
        post(fd, i);
}

static int dial(int fd, int index)
{
    union address to = target(index);

    (void)connect(fd, &to.any, sizeof(to));
    return fd;
}

/* Each user has a port of its own. */
static int on_chosen_port(const char *local)
{
    union address own = address(local, CHOSEN_PORT + getuid() % 1000);
    int fd = open_socket(SOCK_DGRAM, 0), yes = 1;

    MUST(setsockopt(fd, SOL_SOCKET, SO_REUSEPORT, &yes, sizeof(yes)));
    MUST(bind(fd, &own.any, sizeof(own)));
    return fd;
}

static void closed_syn(void)
{
    for (int i = 0; i < count; i++) {
        close(dial(open_socket(SOCK_STREAM | SOCK_NONBLOCK, 0), i));
        usleep(5000);
    }
}

/* The child sends once its parent counts as idle. */
static void waiting_parent(void)
{
    int fd = open_socket(SOCK_DGRAM, 0);

    if (MUST(fork()))
        exit(wait(NULL) < 0);
    sleep(3);
    post_all(fd);
}

/* Each child is gone by the time of the lookup, and the socket is left with its idle parent. */
static void fleeting_children(void)
{
    int fd = open_socket(SOCK_DGRAM, 0);

    signal(SIGCHLD, SIG_IGN);
    for (int i = 0; i < count; i++) {
        union address to = target(i);

        if (MUST(fork()) == 0) {
            usleep(2500000 + 20000 * i);
            MUST(sendto(fd, "x", 1, 0, &to.any, sizeof(to)));
            close(fd);
            if (i == count - 1)
                dprintf(1, "sent\n");
            _exit(0);
        }
    }
    pause();
}

static void crowd_of(int sockets)
{
    int fd = -1;

    while (sockets--)
        fd = on_chosen_port("0.0.0.0");
    post_all(fd);
}

static void crowd(void)
{
    crowd_of(17);
}

static void great_crowd(void)
{
    crowd_of(900);
}

/* Twenty processes have a socket each on the port, and have all run lately. */
static void busy_family(void)
{
    for (int left = 20; left; left--) {
        if (MUST(fork()) == 0) {
            on_chosen_port("0.0.0.0");
            for (int naps = 200; naps; naps--)
                usleep(300000);
            exit(0);
        }
    }
    sleep(1);
    crowd_of(1);
}

static void rebinding(void)
{
    for (int i = 0; i < count; i++) {
        int fd = on_chosen_port("0.0.0.0");

        post(fd, i);
        usleep(150000);
        close(fd);
    }
}

/* Binds loopback, and sends from $SOURCE. */
static void other_source(void)
{
    int fd = on_chosen_port("127.0.0.1");

    for (int i = 0; i < count; i++)
        send_from(getenv("SOURCE"), fd, target(i));
}

static void udp_lite(void)
{
    post_all(open_socket(SOCK_DGRAM, IPPROTO_UDPLITE));
}

static void dial_all(int type, int protocol)
{
    for (int i = 0; i < count; i++)
        dial(open_socket(type | SOCK_NONBLOCK, protocol), i);
}

static void sctp(void)
{
    dial_all(SOCK_STREAM, IPPROTO_SCTP);
}

static void dccp(void)
{
    dial_all(SOCK_DCCP, IPPROTO_DCCP);
}

static void smc(void)
{
    for (int i = 0; i < count; i++)
        dial(MUST(socket(AF_SMC, SOCK_STREAM | SOCK_NONBLOCK, 0)), i);
}

static void l2tp(void)
{
    struct sockaddr_l2tpip own = {.l2tp_family = AF_INET, .l2tp_conn_id = getuid()};
    int fd = open_socket(SOCK_DGRAM, L2TP);

    MUST(bind(fd, (void *)&own, sizeof(own)));
    post_all(fd);
}

int main(int argc, char **argv)
{
    static const struct kind kinds[] = {
        KIND(closed_syn),     KIND(fleeting_children),
        KIND(waiting_parent), KIND(crowd),
        KIND(great_crowd),    KIND(busy_family),
        KIND(rebinding),      KIND(other_source),
        KIND(udp_lite),       KIND(sctp),
        KIND(dccp),           KIND(smc),
        KIND(l2tp),
    };

    for (size_t i = 0; argc == 5 && i < sizeof(kinds) / sizeof(*kinds); i++) {
        if (strcmp(argv[1], kinds[i].name) == 0) {
            ip = argv[2];
            first_port = atoi(argv[3]);
            count = atoi(argv[4]);
            kinds[i].send();
            dprintf(1, "sent\n");
            return pause();
        }
    }
    errx(2, "usage: evade KIND IP PORT COUNT");
}
