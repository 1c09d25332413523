/* senders KIND IP PORT: opens one flow to IP and PORT in the way that KIND names.
 *
 * Prints {"pid": N} with the process that should be named, just before it sends, and then stays. */
#include "net.h"

#include <linux/if_packet.h>
#include <linux/io_uring.h>
#include <net/ethernet.h>
#include <net/if.h>
#include <netinet/icmp6.h>
#include <netinet/ip.h>
#include <netinet/ip_icmp.h>
#include <netinet/udp.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#define SHARED_PORT 5353

static union address to;

static void expect(pid_t pid)
{
    dprintf(1, "{\"pid\": %d}\n", pid);
}

static int open_socket(int type, int protocol)
{
    return MUST(socket(to.any.sa_family, type, protocol));
}

/* The peer is silent, so a TCP socket stays as it is until long after the lookup. */
static void dial(int fd)
{
    if (connect(fd, &to.any, sizeof(to)) == 0)
        MUST(send(fd, "x", 1, 0));
}

static void post(int fd, const void *message, size_t size)
{
    MUST(sendto(fd, message, size, 0, &to.any, sizeof(to)));
}

static int on_shared_port(void)
{
    union address any = address(to.any.sa_family == AF_INET ? "0.0.0.0" : "::", SHARED_PORT);
    int fd = open_socket(SOCK_DGRAM, 0), yes = 1;

    MUST(setsockopt(fd, SOL_SOCKET, SO_REUSEPORT, &yes, sizeof(yes)));
    MUST(bind(fd, &any.any, sizeof(any)));
    return fd;
}

static void tcp(void)
{
    expect(getpid());
    dial(open_socket(SOCK_STREAM, 0));
}

static void mptcp(void)
{
    int fd = open_socket(SOCK_STREAM, 262);

    expect(getpid());
    dial(fd);
}

static void udp(void)
{
    expect(getpid());
    post(open_socket(SOCK_DGRAM, 0), "x", 1);
}

static void connected_udp(void)
{
    expect(getpid());
    dial(open_socket(SOCK_DGRAM, 0));
}

static void *thread_body(void *own_table)
{
    if (own_table)
        MUST(unshare(CLONE_FILES));
    /* Lets a leader that is going to exit do so. */
    usleep(200000);
    tcp();
    return NULL;
}

static void thread(void)
{
    pthread_create(&(pthread_t){0}, NULL, thread_body, NULL);
}

static void thread_with_own_table(void)
{
    pthread_create(&(pthread_t){0}, NULL, thread_body, &to);
}

static void exited_leader(void)
{
    thread();
    syscall(SYS_exit, 0);
}

static void forked(void)
{
    int fd = open_socket(SOCK_STREAM, 0);

    if (MUST(fork()) == 0) {
        expect(getppid());
        dial(fd);
    }
}

static void shared_table(void)
{
    if (MUST(syscall(SYS_clone, CLONE_FILES, 0, 0, 0, 0)) == 0) {
        expect(getppid());
        dial(open_socket(SOCK_STREAM, 0));
    }
}

static void inherited(void)
{
    int fd = open_socket(SOCK_STREAM, 0), closed[2];

    MUST(pipe(closed));
    if (MUST(fork())) {
        close(fd);
        MUST(write(closed[1], "x", 1));
        return;
    }
    MUST(read(closed[0], &(char){0}, 1));
    expect(getpid());
    dial(fd);
}

static void from_init(void)
{
    expect(getpid());
    dial(INHERITED_FD);
}

static void passed(void)
{
    union {
        struct cmsghdr header;
        char room[CMSG_SPACE(sizeof(int))];
    } control = {.header = {.cmsg_len = CMSG_LEN(sizeof(int)),
                            .cmsg_level = SOL_SOCKET,
                            .cmsg_type = SCM_RIGHTS}};
    struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof(control)};
    int pair[2], fd;

    MUST(socketpair(AF_UNIX, SOCK_DGRAM, 0, pair));
    if (MUST(fork())) {
        fd = open_socket(SOCK_STREAM, 0);
        memcpy(CMSG_DATA(&control.header), &fd, sizeof(fd));
        MUST(sendmsg(pair[0], &message, 0));
        close(fd);
        MUST(write(pair[0], "x", 1));
        return;
    }
    MUST(recvmsg(pair[1], &message, 0));
    MUST(read(pair[1], &(char){0}, 1));
    memcpy(&fd, CMSG_DATA(&control.header), sizeof(fd));
    expect(getpid());
    dial(fd);
}

static void setuid_later(void)
{
    int fd = open_socket(SOCK_STREAM, 0);

    MUST(setuid(501));
    expect(getpid());
    dial(fd);
}

static void reuseport(void)
{
    if (MUST(fork())) {
        on_shared_port();
        return;
    }
    /* Until the parent counts as idle. */
    sleep(3);
    expect(getpid());
    post(on_shared_port(), "x", 1);
}

static void busy_reuseport(void)
{
    pid_t child = MUST(fork());
    int fd = on_shared_port();

    usleep(200000);
    if (child) {
        expect(getpid());
        post(fd, "x", 1);
    }
}

static void ping(void)
{
    int is_ipv4 = to.any.sa_family == AF_INET;
    int fd = open_socket(SOCK_DGRAM, is_ipv4 ? IPPROTO_ICMP : IPPROTO_ICMPV6);

    expect(getpid());
    post(fd, &(struct icmphdr){.type = is_ipv4 ? ICMP_ECHO : ICMP6_ECHO_REQUEST},
         sizeof(struct icmphdr));
}

static struct udphdr udp_header(void)
{
    return (struct udphdr){
        .source = htons(SHARED_PORT), .dest = to.v4.sin_port, .len = htons(sizeof(struct udphdr))};
}

static void raw(void)
{
    struct udphdr header = udp_header();

    to.v4.sin_port = 0;
    expect(getpid());
    post(open_socket(SOCK_RAW, IPPROTO_UDP), &header, sizeof(header));
}

static void packet(void)
{
    struct sockaddr_ll link = {AF_PACKET, htons(ETH_P_IP), if_nametoindex("eth0"), .sll_halen = 6,
                               .sll_addr = {255, 255, 255, 255, 255, 255}};
    struct {
        struct iphdr ip;
        struct udphdr udp;
    } datagram = {{.version = 4,
                   .ihl = 5,
                   .tot_len = htons(sizeof(datagram)),
                   .ttl = 64,
                   .protocol = IPPROTO_UDP,
                   .saddr = inet_addr("192.0.2.250"),
                   .daddr = to.v4.sin_addr.s_addr},
                  udp_header()};

    expect(getpid());
    MUST(sendto(MUST(socket(AF_PACKET, SOCK_DGRAM, 0)), &datagram, sizeof(datagram), 0,
                (void *)&link, sizeof(link)));
}

static void connect_through_ring(int without_descriptor)
{
    struct io_uring_params ring = {0};
    int fd = open_socket(SOCK_STREAM, 0), ring_fd = MUST(syscall(SYS_io_uring_setup, 1, &ring));
    char *queue = mmap(NULL, ring.sq_off.array + 4, PROT_READ | PROT_WRITE, MAP_SHARED, ring_fd,
                       IORING_OFF_SQ_RING);
    struct io_uring_sqe *entry =
        mmap(NULL, sizeof(*entry), PROT_READ | PROT_WRITE, MAP_SHARED, ring_fd, IORING_OFF_SQES);

    *entry = (struct io_uring_sqe){
        .opcode = IORING_OP_CONNECT, .fd = fd, .addr = (unsigned long)&to, .off = sizeof(to)};
    if (without_descriptor) {
        MUST(syscall(SYS_io_uring_register, ring_fd, IORING_REGISTER_FILES, &fd, 1));
        close(fd);
        entry->fd = 0;
        entry->flags = IOSQE_FIXED_FILE;
    }
    ++*(volatile unsigned *)(queue + ring.sq_off.tail);
    expect(getpid());
    MUST(syscall(SYS_io_uring_enter, ring_fd, 1, 0, 0, NULL, 0));
}

static void io_uring(void)
{
    connect_through_ring(0);
}

static void io_uring_fixed(void)
{
    connect_through_ring(1);
}

static void bound_udp(void)
{
    expect(getpid());
    post(on_shared_port(), "x", 1);
}

static void gone(void)
{
    bound_udp();
    exit(0);
}

static void stay_restless(void)
{
    expect(getpid());
    for (int left = 6000; left; left--)
        usleep(10000);
}

static void restless_raw_holder(void)
{
    open_socket(SOCK_RAW, IPPROTO_RAW);
    stay_restless();
}

/* As busybox's is just before each request, while it asks about its interface. */
static void dhcp_client(void)
{
    MUST(socket(AF_PACKET, SOCK_DGRAM, htons(ETH_P_IP)));
    restless_raw_holder();
}

static void idle_udp_server(void)
{
    on_shared_port();
    expect(getpid());
}

static void idle_crowd(void)
{
    for (int left = 20; left; left--)
        on_shared_port();
    expect(getpid());
}

/* Listens on IP, and never sleeps for long. */
static void busy_udp_server(void)
{
    to.v4.sin_port = htons(SHARED_PORT);
    MUST(bind(open_socket(SOCK_DGRAM, 0), &to.any, sizeof(to)));
    stay_restless();
}

/* Binds the server's port on loopback, and sends from the server's address, $SOURCE. */
static void borrowed_source(void)
{
    union address loopback = address("127.0.0.1", SHARED_PORT);
    int fd = open_socket(SOCK_DGRAM, 0);

    MUST(bind(fd, &loopback.any, sizeof(loopback)));
    expect(getpid());
    send_from(getenv("SOURCE"), fd, to);
}

static void scan_until_signalled(void)
{
    union address first = to;
    sigset_t go;

    sigemptyset(&go);
    sigaddset(&go, SIGUSR1);
    sigprocmask(SIG_BLOCK, &go, NULL);
    for (int probe = 1;
         probe < 1000 && sigtimedwait(&go, NULL, &(struct timespec){0, 20000000}) < 0; probe++) {
        to.v4.sin_port = htons(probe);
        dial(open_socket(SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    }
    to = first;
}

/* Scans until SIGUSR1, and then starts a child that connects to the port. */
static void scan_then_fork(void)
{
    char ip[INET_ADDRSTRLEN], port[8];

    inet_ntop(AF_INET, &to.v4.sin_addr, ip, sizeof(ip));
    snprintf(port, sizeof(port), "%d", ntohs(to.v4.sin_port));
    scan_until_signalled();
    if (MUST(fork()) == 0)
        MUST(execlp("client", "client", ip, port, "1", "0", NULL));
}

/* Scans until SIGUSR1, and again as a daemon. */
static void scan_then_daemonize(void)
{
    scan_until_signalled();
    MUST(daemon(1, 1));
    usleep(200000);
    scan_until_signalled();
}

int main(int argc, char **argv)
{
    static const struct kind kinds[] = {
        KIND(tcp),
        KIND(mptcp),
        KIND(udp),
        KIND(connected_udp),
        KIND(thread),
        KIND(thread_with_own_table),
        KIND(exited_leader),
        KIND(forked),
        KIND(shared_table),
        KIND(inherited),
        KIND(from_init),
        KIND(passed),
        KIND(setuid_later),
        KIND(reuseport),
        KIND(busy_reuseport),
        KIND(ping),
        KIND(raw),
        KIND(packet),
        KIND(io_uring),
        KIND(io_uring_fixed),
        KIND(bound_udp),
        KIND(gone),
        KIND(restless_raw_holder),
        KIND(dhcp_client),
        KIND(idle_udp_server),
        KIND(idle_crowd),
        KIND(scan_then_fork),
        KIND(scan_then_daemonize),
        KIND(busy_udp_server),
        KIND(borrowed_source),
    };

    for (size_t i = 0; argc == 4 && i < sizeof(kinds) / sizeof(*kinds); i++) {
        if (strcmp(argv[1], kinds[i].name) == 0) {
            to = address(argv[2], atoi(argv[3]));
            kinds[i].send();
            return pause();
        }
    }
    errx(2, "usage: senders KIND IP PORT");
}
