/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* What the probe and the agent share. A change here or in xf_probe.h needs a new name for the map.
 */
#pragma once

#include <xf_probe.h>

#define XF_MAX_QUEUES 64
#define XF_QUEUE_HINTS 64
#define XF_LIKELY_SENDERS 8
#define XF_FOLLOWED_RULES 4

struct xf_target {
    /* The host's number for QEMU's address space, which it never uses again. 0 stops the probe. */
    uint64_t address_space;
    struct xf_probed_guest guest;
};

/* What does not change of a transmit queue while the guest uses it. */
struct xf_queue {
    uint64_t address;
    /* The descriptors of a packed ring, or the available half of a split one and its used half. */
    uint64_t ring, used;
    /* The driver's notes on each buffer. */
    uint64_t states;
    uint32_t count;
    uint32_t is_packed;
};

struct xf_probe {
    /* The agent writes the other one and then changes over, so no program sees half of each. */
    struct xf_target targets[2];
    uint64_t current;
    /* Processes that have sent lately, the likeliest first. */
    uint64_t senders[XF_LIKELY_SENDERS];
    /* What these rules deny is held, as an incident has room for it. */
    uint64_t followed[XF_FOLLOWED_RULES];
    /* Packets whose sender's rules were applied here. */
    uint64_t decided;
    uint64_t stamps;

    /* The guest's transmit queues, and when they were last looked for. */
    uint64_t queue_count;
    uint64_t listed_ns;
    struct xf_queue queues[XF_MAX_QUEUES];
    /* By queue: the position after the last packet that was found there. */
    uint16_t cursors[XF_MAX_QUEUES];
    /* By a hash of the port and its queue: the guest's queue that had its last packet. */
    uint8_t hints[XF_QUEUE_HINTS];
};

/* A finding goes to the agent through a ring, and its packet through a tap. So that they cannot be
 * mismatched, the first four bytes of the frame's source address give way to a stamp. Its first
 * byte is this, which no real source has. */
#define XF_STAMP_OFFSET 6
#define XF_STAMPED 0xff

struct xf_stamped {
    struct xf_finding finding;
    uint32_t stamp;
    /* The bytes that it stands in for. */
    uint32_t original;
};
