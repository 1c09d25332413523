/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
#pragma once

/* Every loop is unrolled. Older verifiers, such as 6.1's, refuse one that the compiler happens to
 * close with a fall-through, and where that happens changes with the compiler. */
#define REPEAT(i, times) _Pragma("clang loop unroll(full)") for (__u32 i = 0; i < (times); i++)
