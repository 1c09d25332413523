/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Applies the rules that name a sender to the one that the probe has found.
 * src/classifier/senders.rs compiles them, and a property test holds the result to the rules' own.
 */
#pragma once

#include "classify.h"
#include "probe/holder.h"
#include "probe/lineage.h"

/* The rules cannot be applied here. */
#define UNDECIDED XF_DENY_BY_SENDER

static __always_inline bool is_same_text(const struct xf_text *text, const __u64 *words)
{
    return text && !(((text->bytes[0] ^ words[0]) & text->mask[0]) |
                     ((text->bytes[1] ^ words[1]) & text->mask[1]));
}

static __always_inline bool fits_texts(const struct scratch *s, void *cells,
                                       const struct xf_group *group)
{
    __u32 at = group->root + XF_GROUP_COMM;

    if (!is_same_text(bpf_map_lookup_elem(cells, &at), s->comm))
        return false;
    REPEAT_UP_TO (i, group->cgroup_cells, PATH_BYTES / 16) {
        at = group->root + XF_GROUP_CGROUP + i;
        if (!is_same_text(bpf_map_lookup_elem(cells, &at), &s->path[2 * i]))
            return false;
    }
    return true;
}

/* The group's pid is that of the process at `level` of the lineage. */
static __always_inline bool fits_lineage(const struct walk *w, const struct xf_group *group,
                                         const struct xf_identity *identity, __u64 level)
{
    const __u64 *starts = w->scratch->starts;

    if (group->fields & XF_WITH_IMAGE)
        return identity && identity->boot == w->guest->boot && w->scratch->lineage &&
               identity->image == w->scratch->image && starts[0] > identity->children_after_ns;
    if (level && !(group->fields & XF_WITH_CHILDREN))
        return false;
    if (!(group->fields & XF_WITH_IDENTITY))
        return true;
    return identity && identity->boot == w->guest->boot &&
           identity->start_ns == starts[level % MAX_LINEAGE] &&
           (!level || starts[(level - 1) % MAX_LINEAGE] > identity->children_after_ns);
}

/* Returns the group's root if the sender fits it, and otherwise 0. */
__noinline __u32 xf_fit_group(__u32 slot, __u32 at, __u64 level)
{
    void *cells = bpf_map_lookup_elem(&xf_tables, &slot);
    const struct xf_group *group = cells ? bpf_map_lookup_elem(cells, &at) : NULL;
    const struct scratch *s;
    struct walk w;

    if (!group || !resume(&w))
        return 0;
    s = w.scratch;
    if (group->traits & ~s->traits || (group->fields & XF_WITH_UID && group->uid != s->finding.uid))
        return 0;
    at = group->root + XF_GROUP_IDENTITY;
    if (!fits_lineage(&w, group, bpf_map_lookup_elem(cells, &at), level) ||
        !fits_texts(s, cells, group))
        return 0;
    return group->root;
}

/* These two add to the outcome in the scratch. */
__noinline int xf_apply_group(__u32 slot, __u32 at, __u64 level)
{
    __u32 root = xf_fit_group(slot, at, level);
    struct scratch *s = only_entry(&scratch);
    __u64 outcome;

    if (!root || !s)
        return 0;
    outcome = xf_classify(s->dst_high, s->dst_low, s->service, slot, root);
    s->outcome = combine(s->outcome, outcome);
    return 0;
}

__noinline int xf_apply_key(__u32 slot, __u64 kind, __u64 value, __u64 level)
{
    void *cells = bpf_map_lookup_elem(&xf_tables, &slot);
    struct scratch *s = only_entry(&scratch);
    __u32 at = XF_SENDERS_CELL, first, count;
    const struct xf_cell *cell = cells ? bpf_map_lookup_elem(cells, &at) : NULL;

    cell = cell && cell->next_count ? search(cells, cell, kind, value) : NULL;
    if (!s || !cell || cell->start_high != kind || cell->start_low != value)
        return 0;
    first = cell->next_first;
    count = cell->next_count;
    if (count > XF_MAX_GROUPS) {
        s->outcome |= UNDECIDED;
        return 0;
    }
    REPEAT_UP_TO (i, count, XF_MAX_GROUPS)
        xf_apply_group(slot, first + i, level);
    return 0;
}

/* What cannot be read of the sender fits no rule, and leaves the outcome UNDECIDED. */
__noinline int xf_apply_table(__u32 slot)
{
    void *cells = bpf_map_lookup_elem(&xf_tables, &slot);
    __u32 at = XF_SENDERS_CELL, fields;
    const struct xf_cell *cell = cells ? bpf_map_lookup_elem(cells, &at) : NULL;
    struct scratch *s;
    struct walk w;

    if (!cell || !resume(&w))
        return false;
    s = w.scratch;
    fields = cell->outcome;
    refill(&w);
    s->lineage = 0;
    if (fields & XF_WITH_CGROUP && !xf_read_cgroup()) {
        s->path[0] = 0;
        s->outcome |= UNDECIDED;
    }
    if (s->traits & XF_IS_PROCESS) {
        if (fields & XF_WITH_COMM && !read_comm(&w))
            s->outcome |= UNDECIDED;
        if (fields & XF_WITH_PID && !xf_read_lineage(fields & XF_WITH_CHILDREN))
            s->outcome |= UNDECIDED;
        if (fields & XF_WITH_IMAGE && !xf_read_image())
            s->outcome |= UNDECIDED;
    }
    xf_apply_key(slot, XF_KEY_NONE, 0, 0);
    xf_apply_key(slot, XF_KEY_UID, s->finding.uid, 0);
    REPEAT_UP_TO (i, s->lineage, MAX_LINEAGE)
        xf_apply_key(slot, XF_KEY_PID, s->pids[i], i);
    return true;
}

/* Returns XF_ALLOW with its rule, or else any of XF_DENY with its rule, XF_LIMIT and UNDECIDED. */
static __always_inline __u64 apply_rules(struct scratch *s, __u32 tables)
{
    s->outcome = 0;
    REPEAT (which, XF_TABLES)
        if (has_table(tables, which) && !xf_apply_table(slot_of_table(tables, which)))
            return UNDECIDED;
    return s->outcome & XF_ALLOW ? s->outcome & ~UNDECIDED : s->outcome;
}

static __always_inline bool is_followed(const struct xf_probe *probe, __u64 outcome)
{
    REPEAT (i, XF_FOLLOWED_RULES)
        if (probe->followed[i] == outcome >> XF_RULE_SHIFT)
            return true;
    return false;
}

/* Of the packet, and of the moment. */
#define OPENS (1 << 27)
#define IS_UNATTENDED (1 << 28)
#define IS_QUESTION (1 << 29)
#define SERVICE_BITS (OPENS - 1)

/* Takes the outcome by headers. If the sender can be told, returns it without the flags that ask
 * for one, and with XF_BY_PROBE, and otherwise 0. `question` is the service, with the flags above.
 */
__noinline __u64 xf_by_sender(__u64 outcome, __u64 high, __u64 low, __u32 question)
{
    const struct xf_control *control = only_entry(&xf_control);
    bool is_unattended = question & IS_UNATTENDED, is_guess;
    const struct xf_finding *finding;
    struct scratch *s;
    struct walk w;
    __u64 own;

    if (!control || !resume(&w) || w.scratch->stage != COMPLETE)
        return 0;
    s = w.scratch;
    finding = &s->finding;
    /* Without the agent, a socket whose holder is not confirmed is denied as its user's. Root's are
     * not, as servers open theirs before they become another user. */
    is_guess = !finding->process && (finding->inode || finding->is_raw);
    if (is_guess && (!is_unattended || !finding->uid || outcome & XF_ALLOW_BY_SENDER))
        return 0;
    s->traits = finding->process ? XF_IS_PROCESS : 0;
    if (!finding->process && !is_guess && question & OPENS)
        s->traits = s->packet.key.proto == IPPROTO_TCP || control->flags & XF_DISTRUST_UNKNOWN
                        ? XF_IS_CLOSED | XF_IS_DISTRUSTED
                        : XF_IS_CLOSED;
    s->dst_high = high;
    s->dst_low = low;
    s->service = question & SERVICE_BITS;
    own = apply_rules(s, control->tables);
    /* Another rule may be the older one, but none can let it pass. */
    if (is_unattended && own & XF_DENY && !(outcome & XF_ALLOW_BY_SENDER))
        own &= ~UNDECIDED;
    if (own & UNDECIDED || (is_guess && !(own & XF_DENY)) ||
        (own & XF_DENY && !is_unattended && is_followed(w.probe, own)))
        return 0;
    w.probe->decided++;
    return combine(outcome & ~(XF_ALLOW_BY_SENDER | XF_DENY_BY_SENDER), own) | XF_BY_PROBE;
}

/* The socket that a verdict of the probe's holds for. A connection has only one. */
__noinline __u32 xf_judged_socket(void)
{
    const struct scratch *s = only_entry(&scratch);

    if (!s || !s->finding.process)
        return XF_NEVER_CACHED;
    return s->packet.key.proto == IPPROTO_TCP && !s->finding.is_raw ? XF_ANY_SOCKET
                                                                    : s->finding.inode;
}
