/* SPDX-License-Identifier: MIT */
/* Checked reads of kernel memory. A read that fails yields zeroes and sets the walk's status, which
 * also ends every loop; callers so need no check after each read. */
#ifndef XF_WALK_H
#define XF_WALK_H

#include "xf_inspector.h"

#define XF_PAGE 4096
/* How often a walk that the guest overtook is started again. */
#define XF_TRIES 6
#define XF_CHUNK_WORDS 64
#define XF_TRANSLATIONS 16

struct xf_translation {
    uint64_t virt, size, phys;
};

struct xf_walk {
    const struct xf_guest *guest;
    const uint64_t *symbol;
    const uint32_t *field;
    enum xf_status status;
    uint64_t steps_left;
    /* The part of the direct map that was last read in place. */
    uint64_t near_virt, near_size;
    const uint8_t *near_bytes;
    /* Outside the direct map: the last translation, and earlier ones by page number. A
     * paravirtualized guest has no direct map, and each of its reads would cost five. */
    struct xf_translation last, earlier[XF_TRANSLATIONS];
};

const struct xf_window *xf_window_at(const struct xf_memory *memory, uint64_t phys);
/* The bytes must lie in one page. */
bool xf_read_physical(const struct xf_memory *memory, uint64_t phys, void *to, uint32_t size);

void xf_walk_begin(struct xf_walk *w, const struct xf_guest *guest);
void xf_read(struct xf_walk *w, uint64_t virt, void *to, uint32_t size);
/* Returns the length. Text that does not fit is cut. */
uint32_t xf_read_text(struct xf_walk *w, uint64_t virt, char *to, uint32_t capacity);

static inline uint32_t xf_part_in_page(uint64_t address, uint64_t size)
{
    uint32_t rest = XF_PAGE - address % XF_PAGE;

    return size < rest ? (uint32_t)size : rest;
}

static inline void xf_tear(struct xf_walk *w)
{
    if (w->status == XF_OK)
        w->status = XF_TORN;
}

/* Forgives a failure in something that the result can do without. */
static inline bool xf_mend(struct xf_walk *w)
{
    if (w->status != XF_TORN)
        return false;
    w->status = XF_OK;
    return true;
}

/* Every loop over guest data calls this each time round. */
static inline bool xf_step(struct xf_walk *w)
{
    if (w->steps_left)
        w->steps_left--;
    else if (w->status != XF_WRONG_VERSION)
        w->status = XF_TOO_MANY_STEPS;
    return w->status == XF_OK;
}

static inline bool xf_has(const struct xf_walk *w, enum xf_field field)
{
    return w->field[field] != XF_ABSENT;
}

/* Gives 0, which no read accepts, for a field that is absent. */
static inline uint64_t xf_at(const struct xf_walk *w, uint64_t base, enum xf_field field)
{
    return xf_has(w, field) ? base + w->field[field] : 0;
}

#define XF_DEFINE_LOAD(bits)                                                                       \
    static inline uint##bits##_t xf_load##bits(struct xf_walk *w, uint64_t virt)                   \
    {                                                                                              \
        uint##bits##_t value;                                                                      \
                                                                                                   \
        if (virt - w->near_virt < w->near_size && virt % sizeof(value) == 0)                       \
            return *(const volatile uint##bits##_t *)(w->near_bytes + (virt - w->near_virt));      \
        xf_read(w, virt, &value, sizeof(value));                                                   \
        return value;                                                                              \
    }                                                                                              \
    static inline uint##bits##_t xf_get##bits(struct xf_walk *w, uint64_t base, enum xf_field f)   \
    {                                                                                              \
        return xf_load##bits(w, xf_at(w, base, f));                                                \
    }

XF_DEFINE_LOAD(8)
XF_DEFINE_LOAD(16)
XF_DEFINE_LOAD(32)
XF_DEFINE_LOAD(64)

/* Bit `index` of a bit field. */
static inline bool xf_get_bit(struct xf_walk *w, uint64_t base, enum xf_field field, uint32_t index)
{
    uint64_t bit = (uint64_t)w->field[field] + index;

    return xf_has(w, field) && xf_load8(w, base + bit / 8) >> bit % 8 & 1;
}

/* Up to XF_CHUNK_WORDS words of an array: in place if possible, and otherwise copied to `spare`. */
static inline const volatile uint64_t *xf_words(struct xf_walk *w, uint64_t virt, uint32_t count,
                                                uint64_t *spare)
{
    uint64_t offset = virt - w->near_virt;

    if (offset < w->near_size && w->near_size - offset >= count * 8ULL && virt % 8 == 0)
        return (const volatile uint64_t *)(w->near_bytes + offset);
    xf_read(w, virt, spare, count * 8);
    return spare;
}

/* A position in a circular list_head list. */
struct xf_list {
    uint64_t head, before, node;
    uint32_t member, link;
};

enum xf_order {
    XF_FORWARDS = 0,
    XF_BACKWARDS = 8,
};

static inline struct xf_list xf_list(const struct xf_walk *w, uint64_t head, enum xf_field member,
                                     enum xf_order order)
{
    return (struct xf_list){.head = xf_has(w, member) ? head : 0,
                            .node = head,
                            .member = w->field[member],
                            .link = order};
}

/* The next entry, or 0 at the end. */
static inline uint64_t xf_next(struct xf_walk *w, struct xf_list *list)
{
    uint64_t next = xf_load64(w, list->node + list->link);

    /* An entry that has left the list may have been reused, and lead past entries not yet seen. */
    if (!list->head || (list->before && xf_load64(w, list->before + list->link) != list->node))
        xf_tear(w);
    list->before = list->node;
    list->node = next;
    return xf_step(w) && next != list->head ? next - list->member : 0;
}

/* Whether an hlist pointer leads to an entry. A chain ends in NULL or in an odd marker. */
static inline bool xf_chain_goes_on(struct xf_walk *w, uint64_t node)
{
    return node && !(node & 1) && xf_step(w);
}

/* Calls `visit` with the first node of each chain that is not empty, until it returns true. */
bool xf_each_chain(struct xf_walk *w, uint64_t slots, uint64_t count,
                   bool (*visit)(struct xf_walk *w, uint64_t node, uint64_t slot, void *context),
                   void *context);

#endif
