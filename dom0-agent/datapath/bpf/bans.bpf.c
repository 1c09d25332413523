/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Drops what comes from a banned address. Whatever it cannot read passes.
 * The maps outlive the agent, so a change to them needs a new version in src/bans.rs. */
#include <stdbool.h>
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in6.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#include "shared.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

#define ROUTER_SOLICITATION 133
#define NEIGHBOUR_ADVERTISEMENT 136

/* By source, with IPv4 as ::ffff:a.b.c.d: when its ban ends. Times are on CLOCK_BOOTTIME. */
struct {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(max_entries, XF_MAX_BANS);
    __uint(map_flags, BPF_F_NO_PREALLOC);
    __type(key, __u32[4]);
    __type(value, __u64);
} xf_bans SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, __u64);
} xf_pause SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, __u64);
} xf_dropped SEC(".maps");

/* A banned neighbour may also be the router, which everyone else is reached through. */
static __always_inline bool is_neighbour_discovery(const struct ipv6hdr *ip, const void *end)
{
    const __u8 *type = (const __u8 *)(ip + 1);

    return ip->nexthdr == IPPROTO_ICMPV6 && ip->hop_limit == 255 && (void *)(type + 1) <= end &&
           *type >= ROUTER_SOLICITATION && *type <= NEIGHBOUR_ADVERTISEMENT;
}

static __always_inline bool read_source(const struct xdp_md *frame, __u32 source[4])
{
    const void *end = (void *)(long)frame->data_end;
    const __be16 *type = (void *)(long)frame->data + 2 * ETH_ALEN;

#pragma unroll
    for (int tags = 0; tags <= XF_MAX_VLAN_TAGS; tags++, type += 2) {
        const struct iphdr *v4 = (void *)(type + 1);
        const struct ipv6hdr *v6 = (void *)(type + 1);

        if ((void *)(v4 + 1) > end)
            return false;
        if (*type == bpf_htons(ETH_P_IP)) {
            source[2] = bpf_htonl(0xffff);
            source[3] = v4->saddr;
            return true;
        }
        if (*type == bpf_htons(ETH_P_IPV6)) {
            if ((void *)(v6 + 1) > end || is_neighbour_discovery(v6, end))
                return false;
            __builtin_memcpy(source, &v6->saddr, sizeof(v6->saddr));
            return true;
        }
        if (*type != bpf_htons(ETH_P_8021Q) && *type != bpf_htons(ETH_P_8021AD))
            return false;
    }
    return false;
}

/* It is also loaded for frames in several buffers, of which it sees the first. */
SEC("xdp")
int xf_drop_banned(struct xdp_md *frame)
{
    __u32 source[4] = {}, zero = 0;
    __u64 *until, *paused_until, *dropped, now;

    if (!read_source(frame, source))
        return XDP_PASS;
    until = bpf_map_lookup_elem(&xf_bans, source);
    if (!until)
        return XDP_PASS;
    now = bpf_ktime_get_boot_ns();
    paused_until = bpf_map_lookup_elem(&xf_pause, &zero);
    dropped = bpf_map_lookup_elem(&xf_dropped, &zero);
    if (now >= *until || !paused_until || now < *paused_until || !dropped)
        return XDP_PASS;
    ++*dropped;
    return XDP_DROP;
}
