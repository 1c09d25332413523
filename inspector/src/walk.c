/* SPDX-License-Identifier: MIT */
#include "walk.h"

void xf_walk_begin(struct xf_walk *w, const struct xf_guest *guest)
{
    *w = (struct xf_walk){
        .guest = guest,
        .symbol = guest->profile->symbol,
        .field = guest->profile->field,
        .status = guest->profile->version == XF_PROFILE_VERSION ? XF_OK : XF_WRONG_VERSION,
        .steps_left = guest->max_steps,
    };
}

static bool locate(struct xf_walk *w, uint64_t virt, uint64_t *phys)
{
    const struct xf_profile *profile = w->guest->profile;
    struct xf_mapping mapping;

    /* The lower half belongs to the guest's users. */
    if ((int64_t)virt >= 0)
        return false;
    *phys = virt - profile->direct_map;
    if (*phys < profile->direct_map_size && profile->direct_map % XF_PAGE == 0) {
        const struct xf_window *window = xf_window_at(&w->guest->memory, *phys);

        if (window && window->phys + window->size <= profile->direct_map_size) {
            w->near_virt = profile->direct_map + window->phys;
            w->near_size = window->size;
            w->near_bytes = window->bytes;
        }
        return true;
    }
    if (virt - w->last.virt >= w->last.size) {
        struct xf_translation *known = &w->earlier[virt / XF_PAGE % XF_TRANSLATIONS];
        uint64_t page = virt - virt % XF_PAGE;

        if (virt - known->virt >= known->size) {
            if (!xf_translate(&w->guest->memory, &profile->paging, page, &mapping))
                return false;
            *known = (struct xf_translation){page, mapping.span, mapping.phys};
        }
        w->last = *known;
    }
    *phys = w->last.phys + (virt - w->last.virt);
    return true;
}

void xf_read(struct xf_walk *w, uint64_t virt, void *to, uint32_t size)
{
    for (uint32_t done = 0, part; done < size; done += part) {
        uint64_t phys;

        part = xf_part_in_page(virt + done, size - done);
        if (!locate(w, virt + done, &phys) ||
            !xf_read_physical(&w->guest->memory, phys, (uint8_t *)to + done, part)) {
            __builtin_memset(to, 0, size);
            xf_tear(w);
            return;
        }
    }
}

uint32_t xf_read_text(struct xf_walk *w, uint64_t virt, char *to, uint32_t capacity)
{
    uint32_t length = 0;

    while (length < capacity - 1 && xf_step(w)) {
        uint32_t wanted = capacity - 1 - length;
        uint32_t end = length + xf_part_in_page(virt + length, wanted < 32 ? wanted : 32);

        xf_read(w, virt + length, to + length, end - length);
        for (; length < end; length++)
            if (!to[length])
                return length;
    }
    to[length] = 0;
    return length;
}

bool xf_each_chain(struct xf_walk *w, uint64_t slots, uint64_t count,
                   bool (*visit)(struct xf_walk *w, uint64_t node, uint64_t slot, void *context),
                   void *context)
{
    uint64_t spare[XF_CHUNK_WORDS];

    for (uint64_t first = 0; first < count && xf_step(w); first += XF_CHUNK_WORDS) {
        uint32_t size = count - first < XF_CHUNK_WORDS ? (uint32_t)(count - first) : XF_CHUNK_WORDS;
        const volatile uint64_t *heads = xf_words(w, slots + first * 8, size, spare);

        for (uint32_t i = 0; i < size; i++) {
            uint64_t node = heads[i];

            if (xf_chain_goes_on(w, node) && visit(w, node, first + i, context))
                return true;
        }
    }
    return false;
}
