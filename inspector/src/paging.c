/* SPDX-License-Identifier: MIT */
/* Guest physical memory and x86-64 page tables. */
#include "walk.h"

#define ENTRY_PRESENT 0x1
#define ENTRY_WRITABLE 0x2
#define ENTRY_LARGE 0x80
#define ENTRY_FRAME 0x000ffffffffff000ULL

const struct xf_window *xf_window_at(const struct xf_memory *memory, uint64_t phys)
{
    for (uint32_t i = 0; i < memory->window_count; i++)
        if (phys - memory->windows[i].phys < memory->windows[i].size)
            return &memory->windows[i];
    return NULL;
}

bool xf_read_physical(const struct xf_memory *memory, uint64_t phys, void *to, uint32_t size)
{
    const struct xf_window *window = xf_window_at(memory, phys);
    const uint8_t *from;

    if (!window)
        return memory->read && memory->read(memory->context, phys, to, size);
    from = window->bytes + (phys - window->phys);
    /* A word is read in one piece, so that it is never half old and half new. */
    if (size == 8 && phys % 8 == 0) {
        uint64_t word = *(const volatile uint64_t *)from;

        __builtin_memcpy(to, &word, sizeof(word));
    } else {
        __builtin_memcpy(to, from, size);
    }
    return true;
}

bool xf_translate(const struct xf_memory *memory, const struct xf_paging *paging, uint64_t virt,
                  struct xf_mapping *mapping)
{
    uint32_t levels = paging->levels == 5 ? 5 : 4;
    uint64_t table = paging->root & ENTRY_FRAME;
    int64_t above = (int64_t)virt >> (11 + 9 * levels);

    mapping->writable = true;
    mapping->span = XF_PAGE;
    if (above != 0 && above != -1)
        return false;
    for (uint32_t level = levels; level > 0; level--) {
        uint32_t shift = 3 + 9 * level;
        uint64_t within = virt & ((1ULL << shift) - 1), entry;

        mapping->span = (1ULL << shift) - within;
        if (!xf_read_physical(memory, table + (virt >> shift & 511) * 8, &entry, 8) ||
            !(entry & ENTRY_PRESENT))
            return false;
        mapping->writable &= !!(entry & ENTRY_WRITABLE);
        table = entry & ENTRY_FRAME;
        if (level == 1 || (level <= 3 && entry & ENTRY_LARGE)) {
            mapping->phys = (table >> shift << shift) + within;
            return true;
        }
    }
    return false;
}

bool xf_read_virtual(const struct xf_memory *memory, const struct xf_paging *paging, uint64_t virt,
                     void *to, size_t size)
{
    struct xf_mapping mapping = {0};

    for (size_t done = 0; done < size;) {
        uint32_t part = xf_part_in_page(virt + done, size - done);

        if (!mapping.span && !xf_translate(memory, paging, virt + done, &mapping))
            return false;
        if (!xf_read_physical(memory, mapping.phys, (uint8_t *)to + done, part))
            return false;
        mapping.phys += part;
        mapping.span -= part;
        done += part;
    }
    return true;
}
