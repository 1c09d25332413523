/* SPDX-License-Identifier: MIT */
#include "modules.h"

/* Elf64_Sym */
#define SYMBOL_SIZE 24
#define SYMBOL_VALUE 8

static bool text_is(struct xf_walk *w, uint64_t virt, const char *wanted)
{
    char text[32];
    uint32_t i = 0;

    xf_read_text(w, virt, text, sizeof(text));
    while (text[i] && text[i] == wanted[i])
        i++;
    return text[i] == wanted[i];
}

static uint64_t listed(struct xf_walk *w, uint64_t module, const char *name)
{
    uint64_t kallsyms = xf_get64(w, module, XF_MODULE_KALLSYMS);
    uint64_t symbol = xf_get64(w, kallsyms, XF_KALLSYMS_SYMBOLS);
    uint64_t strings = xf_get64(w, kallsyms, XF_KALLSYMS_STRINGS);

    for (uint32_t left = xf_get32(w, kallsyms, XF_KALLSYMS_COUNT); left && xf_step(w); left--) {
        if (text_is(w, strings + xf_load32(w, symbol), name))
            return xf_load64(w, symbol + SYMBOL_VALUE);
        symbol += SYMBOL_SIZE;
    }
    return 0;
}

/* From Linux 4.19, an export has distances in place of pointers. */
static uint64_t target(struct xf_walk *w, uint64_t member)
{
    return xf_has(w, XF_EXPORT_NAME) ? xf_load64(w, member)
                                     : member + (uint64_t)(int32_t)xf_load32(w, member);
}

static uint64_t exported(struct xf_walk *w, uint64_t module, const char *name)
{
    enum xf_field its_name = xf_has(w, XF_EXPORT_NAME) ? XF_EXPORT_NAME : XF_EXPORT_NAME_OFFSET;
    uint64_t entry;

    if (!xf_has(w, XF_MODULE_EXPORTS))
        return 0;
    entry = xf_get64(w, module, XF_MODULE_EXPORTS);
    for (uint32_t left = xf_get32(w, module, XF_MODULE_EXPORT_COUNT); left && xf_step(w); left--) {
        if (text_is(w, target(w, xf_at(w, entry, its_name)), name))
            return target(w, entry);
        entry += w->field[XF_EXPORT_SIZE];
    }
    return 0;
}

/* Without CONFIG_KALLSYMS_ALL, a module lists only its functions. */
static uint64_t variable(struct xf_walk *w, uint64_t module, const char *name)
{
    return exported(w, module, name) ?: listed(w, module, name);
}

static void read_module(struct xf_walk *w, uint64_t module, struct xf_module_symbols *found)
{
    uint64_t name = xf_at(w, module, XF_MODULE_NAME), table;

    if (text_is(w, name, "nf_conntrack")) {
        found->has_conntrack_module = true;
        found->conntrack_slots = variable(w, module, "nf_conntrack_hash");
        found->conntrack_slot_count = variable(w, module, "nf_conntrack_htable_size");
    } else if (!found->raw6_slots && text_is(w, name, "ipv6") &&
               (table = variable(w, module, "raw_v6_hashinfo"))) {
        found->raw6_slots = xf_at(w, table, XF_RAW_TABLE_SLOTS);
    }
}

const struct xf_module_symbols *xf_module_symbols(struct xf_walk *w)
{
    struct xf_memo *memo = w->guest->memo;
    struct xf_list modules = xf_list(w, w->symbol[XF_MODULES], XF_MODULE_LIST, XF_FORWARDS);
    uint64_t newest = w->symbol[XF_MODULES] ? xf_next(w, &modules) : 0;

    if (newest && newest == memo->newest_module)
        return &memo->symbols;
    memo->symbols = (struct xf_module_symbols){
        .conntrack_slots = w->symbol[XF_CONNTRACK_SLOTS],
        .conntrack_slot_count = w->symbol[XF_CONNTRACK_SLOT_COUNT],
        .raw6_slots = w->symbol[XF_RAW6_SLOTS],
    };
    for (uint64_t module = newest; module; module = xf_next(w, &modules))
        read_module(w, module, &memo->symbols);
    memo->newest_module = w->status == XF_OK ? newest : 0;
    return &memo->symbols;
}
