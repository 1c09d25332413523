/* channel FIELD IP PORT PAUSE_US COUNT TEXT: sends COUNT packets that carry TEXT, over and over, in
 * a header field: one bit each in "ttl", and three in "class", "label" or "reserved". */
#include "net.h"

#include <netinet/tcp.h>

#define IPV6_FLOWINFO_SEND 33
#define SOURCE_PORT 47000

static int bits_at(const char *text, int first, int count)
{
    int value = 0;

    for (int bit = first; bit < first + count; bit++)
        value = value << 1 | (text[bit / 8 % strlen(text)] >> (7 - bit % 8) & 1);
    return value;
}

static void set(int fd, int level, int option, int value)
{
    MUST(setsockopt(fd, level, option, &value, sizeof(value)));
}

/* Over IPv4, from a socket that is connected. */
static void send_syn(int fd, const union address *to, int reserved)
{
    union address from;
    socklen_t size = sizeof(from);
    union {
        struct {
            struct in_addr src, dst;
            uint16_t proto, length;
            struct tcphdr tcp;
        };
        uint16_t words[16];
    } summed;
    uint32_t sum = 0;

    MUST(getsockname(fd, &from.any, &size));
    summed.src = from.v4.sin_addr;
    summed.dst = to->v4.sin_addr;
    summed.proto = htons(IPPROTO_TCP);
    summed.length = htons(sizeof(summed.tcp));
    summed.tcp = (struct tcphdr){.source = htons(SOURCE_PORT),
                                 .dest = to->v4.sin_port,
                                 .doff = 5,
                                 .res1 = reserved << 1,
                                 .syn = 1,
                                 .window = htons(512)};
    for (int i = 0; i < 16; i++)
        sum += summed.words[i];
    summed.tcp.check = ~(sum % 0xffff);
    MUST(send(fd, &summed.tcp, sizeof(summed.tcp), 0));
}

int main(int argc, char **argv)
{
    union address to;
    int fd, is_raw, is_ipv6, level;

    if (argc != 7)
        errx(2, "usage: channel ttl|class|label|reserved IP PORT PAUSE_US COUNT TEXT");
    to = address(argv[2], atoi(argv[3]));
    is_raw = !strcmp(argv[1], "reserved");
    is_ipv6 = to.any.sa_family == AF_INET6;
    level = is_ipv6 ? IPPROTO_IPV6 : IPPROTO_IP;
    fd = MUST(socket(to.any.sa_family, is_raw ? SOCK_RAW : SOCK_DGRAM, is_raw ? IPPROTO_TCP : 0));
    MUST(connect(fd, &to.any, sizeof(to)));
    for (int i = 0; i < atoi(argv[5]); i++) {
        int three = bits_at(argv[6], 3 * i, 3);

        if (!strcmp(argv[1], "ttl")) {
            set(fd, level, is_ipv6 ? IPV6_UNICAST_HOPS : IP_TTL, 64 + bits_at(argv[6], i, 1));
        } else if (!strcmp(argv[1], "class")) {
            set(fd, level, is_ipv6 ? IPV6_TCLASS : IP_TOS, three << 2);
        } else if (!is_raw) {
            set(fd, level, IPV6_FLOWINFO_SEND, 1);
            to.v6.sin6_flowinfo = htonl(8 | three);
        }
        if (is_raw)
            send_syn(fd, &to, three);
        else
            MUST(sendto(fd, "x", 1, 0, &to.any, sizeof(to)));
        usleep(atoi(argv[4]));
    }
    return 0;
}
