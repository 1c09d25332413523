/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* The benchmark's yardstick, the least that a stateful filter can do: one LRU lookup by tuple. */
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/ip.h>
#include <linux/pkt_cls.h>
#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#include "shared.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

struct tuple {
    __u32 src, dst, ports, proto;
};

struct {
    __uint(type, BPF_MAP_TYPE_LRU_HASH);
    __uint(max_entries, XF_FLOWS);
    __type(key, struct tuple);
    __type(value, int);
} tuples SEC(".maps");

SEC("tc")
int floor_program(struct __sk_buff *skb)
{
    struct ethhdr *ethernet = (void *)(long)skb->data;
    struct iphdr *ip = (void *)(ethernet + 1);
    __u32 *ports = (void *)(ip + 1);
    int pass = TC_ACT_UNSPEC, *verdict;
    struct tuple tuple;

    if ((void *)(ports + 1) > (void *)(long)skb->data_end ||
        ethernet->h_proto != bpf_htons(ETH_P_IP))
        return pass;
    tuple = (struct tuple){ip->saddr, ip->daddr, *ports, ip->protocol};
    verdict = bpf_map_lookup_elem(&tuples, &tuple);
    if (verdict)
        return *verdict;
    bpf_map_update_elem(&tuples, &tuple, &pass, BPF_ANY);
    return pass;
}
