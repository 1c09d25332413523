/* SPDX-License-Identifier: MIT */
/* Variables of the subsystems that can be modules. */
#ifndef XF_MODULES_H
#define XF_MODULES_H

#include "walk.h"

/* They are looked for again whenever another module has been loaded. */
const struct xf_module_symbols *xf_module_symbols(struct xf_walk *w);

/* For when they have led nowhere, as after their module was unloaded. */
static inline void xf_forget_modules(struct xf_walk *w)
{
    w->guest->memo->newest_module = 0;
}

#endif
