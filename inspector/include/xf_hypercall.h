/* SPDX-License-Identifier: MIT */
/* The hypercall that hypervisor-patches/ adds to Xen: long xfilter_op(struct xf_op *op).
 *
 * It returns 0 or a negated errno:
 *
 *   ENOSYS      this Xen is not patched
 *   EPERM       the caller is not the control domain, or names itself
 *   EACCES      `version` is another
 *   EOPNOTSUPP  `command` is unknown
 *   ESRCH       there is no such domain, or it is being destroyed
 *   EFAULT      an address in the caller's memory is bad
 *   EINVAL      a size, a count, a profile or another argument is bad
 *   ENOENT      the domain has no profile with that tag
 *   EAGAIN      the guest holds the lock of its process list, or another call is under way
 *   E2BIG       the guest's lists are too long for one call, or cyclic
 *   ENOMEM      Xen has no room for the domain's state */
#ifndef XF_HYPERCALL_H
#define XF_HYPERCALL_H

#include "xf_inspector.h"

/* __HYPERVISOR_arch_2 */
#define XF_HYPERCALL 50
/* Changes with the layout or meaning of anything that is passed, struct xf_lookup included. */
#define XF_OP_VERSION 3

#define XF_OP_MAX_LOOKUPS 32
#define XF_OP_MAX_FILTER 64
#define XF_OP_MAX_RANGES 128
#define XF_OP_MAX_COPY_BYTES 65536

enum xf_command {
    XF_OP_COUNT,
    XF_OP_LOAD_PROFILE,
    XF_OP_FIND_SENDERS,
    XF_OP_COPY,
};

/* An array in the caller's memory. `item_size` must be that of its type. */
struct xf_array {
    uint64_t address;
    uint32_t count;
    uint32_t item_size;
};

/* Output: what the hypervisor has done for the domain since it was created. */
struct xf_op_count {
    uint64_t lookups;
    /* The calls that ended in EAGAIN for a held lock, and in E2BIG. */
    uint64_t locked, too_long;
    /* The domain is paused to check a profile, and for a lookup that it keeps overtaking. */
    uint64_t pauses, longest_pause_ns;
};

/* A profile that does not fit the guest is refused, and then the earlier one stays. */
struct xf_op_load_profile {
    /* Any number that tells this boot of the guest from others. */
    uint64_t tag;
    /* One struct xf_profile. */
    struct xf_array profile;
};

struct xf_op_find_senders {
    uint64_t tag;
    /* Of struct xf_lookup, each with its flow set. */
    struct xf_array lookups;
    /* Of uint32_t: the filter, if `is_filtered` is 1. */
    struct xf_array pids, uids;
    uint32_t is_filtered;
    /* enum xf_method */
    uint32_t method;
    /* Output: how many lookups have their result, from the first. On success that is at least one;
     * call again for the rest. */
    uint32_t done;
    uint32_t zero;
};

struct xf_range {
    uint64_t virt;
    uint32_t size;
    /* Output: 1 if all of it is mapped. Otherwise its bytes are undefined. */
    uint32_t is_copied;
};

/* Copies guest virtual memory. It needs no profile, and does not pause the guest. */
struct xf_op_copy {
    uint64_t root;
    uint32_t levels;
    uint32_t zero;
    /* Of struct xf_range. */
    struct xf_array ranges;
    /* Of bytes: the ranges, one after the other. */
    struct xf_array to;
};

union xf_arguments {
    struct xf_op_count count;
    struct xf_op_load_profile load_profile;
    struct xf_op_find_senders find_senders;
    struct xf_op_copy copy;
};

struct xf_op {
    uint32_t version;
    /* enum xf_command */
    uint16_t command;
    uint16_t domain;
    union xf_arguments u;
};

#endif
