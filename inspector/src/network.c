/* SPDX-License-Identifier: MIT */
#include "network.h"

static bool has_ipv4(struct xf_walk *w, uint64_t device, uint32_t wanted)
{
    uint64_t ip = xf_get64(w, device, XF_DEVICE_IP4);
    uint64_t address = ip ? xf_get64(w, ip, XF_IP4_ADDRESSES) : 0;

    for (; address && xf_step(w); address = xf_get64(w, address, XF_ADDRESS4_NEXT))
        if (xf_get32(w, address, XF_ADDRESS4_VALUE) == wanted)
            return true;
    return false;
}

static bool has_ipv6(struct xf_walk *w, uint64_t device, const struct xf_address *wanted)
{
    uint64_t ip = xf_get64(w, device, XF_DEVICE_IP6);
    struct xf_list addresses =
        xf_list(w, xf_at(w, ip, XF_IP6_ADDRESSES), XF_ADDRESS6_LIST, XF_FORWARDS);

    for (uint64_t entry; ip && (entry = xf_next(w, &addresses));) {
        struct xf_address address = xf_get_address(w, entry, XF_ADDRESS6_VALUE, false);

        if (xf_same_address(&address, wanted))
            return true;
    }
    return false;
}

bool xf_net_has_address(struct xf_walk *w, uint64_t net, const struct xf_address *address)
{
    struct xf_list devices = xf_list(w, xf_at(w, net, XF_NET_DEVICES), XF_DEVICE_LIST, XF_FORWARDS);

    for (uint64_t device; (device = xf_next(w, &devices));)
        if (xf_is_ipv4(address) ? has_ipv4(w, device, address->word[3])
                                : has_ipv6(w, device, address))
            return true;
    return false;
}

bool xf_is_own_address(struct xf_walk *w, const struct xf_address *address)
{
    struct xf_list nets = xf_namespaces(w);
    uint64_t first = w->symbol[XF_INIT_NET];

    if (!xf_has(w, XF_NET_OWNER))
        return xf_net_has_address(w, first, address);
    /* Any user can make a namespace, and give it the address of someone whom the guest routes. */
    for (uint64_t net; (net = xf_next(w, &nets));)
        if (xf_get64(w, net, XF_NET_OWNER) == xf_get64(w, first, XF_NET_OWNER) &&
            xf_net_has_address(w, net, address))
            return true;
    return false;
}

bool xf_forwards(struct xf_walk *w, const struct xf_address *address)
{
    bool is_ipv4 = xf_is_ipv4(address);
    uint64_t settings = xf_get64(w, w->symbol[XF_INIT_NET], is_ipv4 ? XF_NET_CONF4 : XF_NET_CONF6);

    return settings && xf_get32(w, settings, is_ipv4 ? XF_CONF4_FORWARDING : XF_CONF6_FORWARDING);
}
