/* SPDX-License-Identifier: MIT */
/* Paths of cgroups and files. The kernel links them from the leaf upwards, so they are built from
 * the end of the buffer and then moved to its start. */
#include "process.h"

struct path {
    char *text;
    uint32_t start;
};

static void prepend(struct xf_walk *w, struct path *path, uint64_t name)
{
    char part[256];
    uint32_t length = xf_read_text(w, name, part, sizeof(part));

    /* Losing the leaf end keeps what a rule matches on: the top of the path. */
    while (length + 1 > path->start) {
        uint32_t end = XF_PATH_BYTES, cut;

        while (path->text[--end] != '/' && end > path->start)
            ;
        cut = XF_PATH_BYTES - end;
        for (uint32_t i = end; i-- > path->start;)
            path->text[i + cut] = path->text[i];
        path->start += cut;
    }
    path->start -= length + 1;
    path->text[path->start] = '/';
    __builtin_memcpy(path->text + path->start + 1, part, length);
}

static void finish(struct xf_walk *w, struct path *path)
{
    uint32_t length = XF_PATH_BYTES - path->start;

    if (length == XF_PATH_BYTES)
        length--;
    for (uint32_t i = 0; i < length; i++)
        path->text[i] = path->text[path->start + i];
    if (!length)
        path->text[length++] = '/';
    path->text[w->status == XF_OK ? length : 0] = 0;
}

void xf_cgroup_path(struct xf_walk *w, uint64_t cgroup, char *text)
{
    struct path path = {.text = text, .start = XF_PATH_BYTES};
    uint64_t node = xf_get64(w, cgroup, XF_CGROUP_NODE);

    for (uint64_t parent; (parent = xf_get64(w, node, XF_KERNFS_PARENT)) && xf_step(w);
         node = parent)
        prepend(w, &path, xf_get64(w, node, XF_KERNFS_NAME));
    finish(w, &path);
}

void xf_file_path(struct xf_walk *w, uint64_t file, char *text)
{
    struct path path = {.text = text, .start = XF_PATH_BYTES};
    uint64_t mount = xf_get64(w, file, XF_FILE_MOUNT) - w->field[XF_MOUNT_VFSMOUNT];
    uint64_t dentry = xf_get64(w, file, XF_FILE_DENTRY);

    while (xf_step(w)) {
        uint64_t above;

        if (dentry == xf_get64(w, mount, XF_MOUNT_ROOT)) {
            above = xf_get64(w, mount, XF_MOUNT_PARENT);
            if (above == mount)
                break;
            dentry = xf_get64(w, mount, XF_MOUNT_POINT);
            mount = above;
            continue;
        }
        prepend(w, &path, xf_get64(w, dentry, XF_DENTRY_NAME));
        above = xf_get64(w, dentry, XF_DENTRY_PARENT);
        /* A file outside any folder, such as a memfd, is its own parent. */
        if (above == dentry)
            break;
        dentry = above;
    }
    finish(w, &path);
}
