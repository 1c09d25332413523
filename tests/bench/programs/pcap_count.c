/* pcap_count INTERFACE BUFFER_BYTES BATCHES: counts what bpf/histogram.h counts, through libpcap,
 * until SIGINT, and prints the bins. It is spared VLAN tags, extension headers and the outgoing
 * direction, and copies headers alone. */
#include <err.h>
#include <netinet/in.h>
#include <pcap.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>

#include "../../../dom0-agent/datapath/bpf/shared.h"

#define SNAP_BYTES 128
#define TIMEOUT_MS 10
#define BIN_BITS 8

static const char *const names[XF_FIELDS] = {
    "ipv4-tos",
    "ipv4-ttl",
    "ipv4-id",
    "ipv4-fragment-offset",
    "ipv6-traffic-class",
    "ipv6-flow-label",
    "ipv6-hop-limit",
    "ipv6-next-header",
    "ipv6-payload-length",
    "tcp-timestamp",
    "tcp-ack",
    "tcp-reserved",
    "udp-checksum",
    "icmp-payload",
};
static uint32_t bins[XF_FIELDS][1 << BIN_BITS], last[XF_LAST_VALUES];
static volatile uint32_t changes[XF_FIELDS];
static pcap_t *capture;

static uint32_t number(const uint8_t *at, int bytes)
{
    uint32_t value = 0;

    while (bytes--)
        value = value << 8 | *at++;
    return value;
}

static uint32_t mix(uint32_t hash, uint32_t word)
{
    hash = (hash ^ word) * 0x9e3779b1;
    return hash ^ hash >> 15;
}

static void count(enum xf_field field, int bits, uint32_t value)
{
    bins[field][bits > BIN_BITS ? value >> (bits - BIN_BITS) : value]++;
}

static void count_steady(enum xf_field field, int bits, uint32_t value, uint32_t flow)
{
    uint32_t *slot = &last[mix(flow, field) % XF_LAST_VALUES];

    count(field, bits, value);
    changes[field] += *slot != value;
    *slot = value;
}

static void count_tcp(const uint8_t *tcp, const uint8_t *end, uint32_t flow)
{
    count(XF_TCP_ACK, 32, number(tcp + 8, 4));
    count_steady(XF_TCP_RESERVED, 4, tcp[12] & 0xf, flow);
    if (end > tcp + (tcp[12] >> 4) * 4)
        end = tcp + (tcp[12] >> 4) * 4;
    for (const uint8_t *at = tcp + 20; at + 10 <= end && *at; at += *at == 1 ? 1 : at[1] ?: 1)
        if (*at == 8)
            return count(XF_TCP_TIMESTAMP, 8, at[5]);
}

static void count_frame(u_char *unused, const struct pcap_pkthdr *header, const uint8_t *frame)
{
    const uint8_t *ip = frame + 14, *end = frame + header->caplen, *next;
    uint32_t flow, proto;

    (void)unused;
    if (ip + 20 <= end && number(frame + 12, 2) == 0x0800) {
        next = ip + (ip[0] & 0xf) * 4;
        proto = ip[9];
        flow = mix(number(ip + 16, 4), next + 4 <= end ? number(next, 4) : 0);
        count_steady(XF_IPV4_TOS, 8, ip[1], flow);
        count_steady(XF_IPV4_TTL, 8, ip[8], flow);
        count(XF_IPV4_ID, 16, number(ip + 4, 2));
        count(XF_IPV4_FRAGMENT_OFFSET, 13, number(ip + 6, 2) & 0x1fff);
    } else if (ip + 44 <= end && number(frame + 12, 2) == 0x86dd) {
        next = ip + 40;
        proto = ip[6];
        flow = mix(number(ip + 36, 4), number(next, 4));
        count_steady(XF_IPV6_TRAFFIC_CLASS, 8, number(ip, 2) >> 4 & 0xff, flow);
        count_steady(XF_IPV6_FLOW_LABEL, 20, number(ip, 4) & 0xfffff, flow);
        count_steady(XF_IPV6_HOP_LIMIT, 8, ip[7], flow);
        count(XF_IPV6_NEXT_HEADER, 8, proto);
        count(XF_IPV6_PAYLOAD_LENGTH, 16, number(ip + 4, 2));
    } else {
        return;
    }
    if (proto == IPPROTO_TCP && next + 14 <= end)
        count_tcp(next, end, flow);
    else if (proto == IPPROTO_UDP && next + 8 <= end)
        count_steady(XF_UDP_CHECKSUM, 16, number(next + 6, 2), flow);
    else if ((proto == IPPROTO_ICMP || proto == IPPROTO_ICMPV6) && next + 8 < end)
        count_steady(XF_ICMP_PAYLOAD, 8, end[-1], flow);
}

static void stop(int signal)
{
    (void)signal;
    pcap_breakloop(capture);
}

int main(int argc, char **argv)
{
    char error[PCAP_ERRBUF_SIZE];

    if (argc != 4)
        errx(2, "usage: pcap_count INTERFACE BUFFER_BYTES BATCHES");
    if (!(capture = pcap_create(argv[1], error)))
        errx(1, "%s", error);
    pcap_set_snaplen(capture, SNAP_BYTES);
    pcap_set_buffer_size(capture, atoi(argv[2]));
    pcap_set_immediate_mode(capture, !atoi(argv[3]));
    pcap_set_timeout(capture, TIMEOUT_MS);
    if (pcap_activate(capture) < 0 || pcap_setdirection(capture, PCAP_D_IN))
        errx(1, "%s", pcap_geterr(capture));
    signal(SIGINT, stop);
    puts("ready");
    fflush(stdout);
    if (pcap_loop(capture, -1, count_frame, NULL) == PCAP_ERROR)
        errx(1, "%s", pcap_geterr(capture));
    for (int field = 0; field < XF_FIELDS; field++) {
        printf("%s\"%s\": ", field ? "], " : "{", names[field]);
        for (int bin = 0; bin < 1 << BIN_BITS; bin++)
            printf("%s%u", bin ? ", " : "[", bins[field][bin]);
    }
    puts("]}");
    return 0;
}
