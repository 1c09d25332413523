/* hypercall count DOMID | hypercall misuse|damage|hammer DOMID PROFILE
 *
 * Calls the patched Xen directly, in dom0 or in a guest, and prints each outcome as a JSON member.
 * PROFILE is a file that holds the domain's struct xf_profile. */
#include "../guest/net.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <time.h>

#include "xf_hypercall.h"

#define PAGE 4096
#define TAG 1
#define UNMAPPED 0x1000
#define XEN_TEXT 0xffff82d040200000
#define MAX_HAMMER_SECS 120

struct privcmd_hypercall {
    uint64_t number, argument[5];
};

struct privcmd_map {
    uint32_t count;
    uint16_t domain;
    uint64_t address;
    const uint64_t *frames;
    int *errors;
};

static int privcmd;
static uint16_t domain;
static struct xf_profile profile, offered;
static struct xf_lookup lookups[XF_OP_MAX_LOOKUPS];
static struct xf_range ranges[2];
static uint8_t bytes[XF_OP_MAX_COPY_BYTES];
static struct xf_op op;

#define ARRAY(items, how_many) ((struct xf_array){(uintptr_t)(items), how_many, sizeof(*(items))})

static int call_at(uint64_t address)
{
    struct privcmd_hypercall call = {XF_HYPERCALL, {address}};

    return ioctl(privcmd, _IOC(_IOC_NONE, 'P', 0, sizeof(call)), &call) < 0 ? errno : 0;
}

static int call(void)
{
    return call_at((uintptr_t)&op);
}

static void report(const char *name, long long outcome)
{
    printf("\"%s\": %lld,\n", name, outcome);
}

static void begin(enum xf_command command)
{
    op = (struct xf_op){.version = XF_OP_VERSION, .command = command, .domain = domain};
}

/* Each of these three sets up a call that is valid. */
static void load(void)
{
    begin(XF_OP_LOAD_PROFILE);
    offered = profile;
    op.u.load_profile = (struct xf_op_load_profile){TAG, ARRAY(&offered, 1)};
}

static void find(void)
{
    begin(XF_OP_FIND_SENDERS);
    for (int i = 0; i < XF_OP_MAX_LOOKUPS; i++)
        lookups[i].flow = (struct xf_flow){.proto = IPPROTO_TCP, .tuple.src_port = 1 + i};
    op.u.find_senders = (struct xf_op_find_senders){
        .tag = TAG, .lookups = ARRAY(lookups, 4), .method = XF_BY_TRAVERSAL};
}

static void copy(void)
{
    begin(XF_OP_COPY);
    ranges[0] = (struct xf_range){profile.symbol[XF_INIT_TASK] + profile.field[XF_TASK_COMM], 8, 0};
    ranges[1] = (struct xf_range){XEN_TEXT, 8, 1};
    op.u.copy = (struct xf_op_copy){profile.paging.root, profile.paging.levels, 0, ARRAY(ranges, 2),
                                    ARRAY(bytes, 16)};
}

/* A running guest holds its lock now and then. */
static int call_until_unlocked(void)
{
    int outcome, tries = 1000;

    while ((outcome = call()) == EAGAIN && tries--)
        usleep(1000);
    return outcome;
}

#define TRY(name, valid, change) (valid(), change, report(name, call_until_unlocked()))

static void misuse(void)
{
    struct xf_op_find_senders *search = &op.u.find_senders;

    TRY("valid load", load, (void)0);
    TRY("valid copy", copy, (void)0);
    report("copied the kernel", ranges[0].is_copied && !memcmp(bytes, "swapper/", 8));
    report("copied Xen", ranges[1].is_copied);
    TRY("copy through any page", copy, op.u.copy.root = 0xfffffffff000);
    report("copied through any page", ranges[0].is_copied);

    TRY("another version", find, op.version++);
    TRY("unknown command", find, op.command = 99);
    TRY("domain that never was", find, op.domain = 31000);
    TRY("domain id of Xen", find, op.domain = 0x7ff2);
    TRY("domain id for self", find, op.domain = 0x7ff0);
    TRY("dom0", find, op.domain = 0);

    report("pointer to nothing", call_at(UNMAPPED));
    report("pointer into Xen", call_at(XEN_TEXT));
    TRY("pointer for profile", load, op.u.load_profile.profile.address = UNMAPPED);
    TRY("pointer for lookups", find, search->lookups.address = XEN_TEXT);
    TRY("pointer that wraps", find, search->lookups.address = -8);
    TRY("pointer for filter", find,
        (search->is_filtered = 1, search->pids = ARRAY((uint32_t *)UNMAPPED, 1)));
    TRY("pointer for ranges", copy, op.u.copy.ranges.address = 0);
    TRY("pointer for copy", copy, op.u.copy.to.address = XEN_TEXT);

    TRY("size of profile", load, op.u.load_profile.profile.item_size++);
    TRY("size of no lookups", find, search->lookups.count = 0);
    TRY("size of too many lookups", find, search->lookups.count = XF_OP_MAX_LOOKUPS + 1);
    TRY("size of a lookup", find, search->lookups.item_size--);
    TRY("size of filter", find,
        (search->is_filtered = 1, search->pids = ARRAY((uint32_t *)bytes, XF_OP_MAX_FILTER + 1)));
    TRY("size of too many ranges", copy, op.u.copy.ranges.count = XF_OP_MAX_RANGES + 1);
    TRY("size of a range", copy, ranges[0].size++);
    TRY("size that wraps", copy, (ranges[0].size = -1, ranges[1].size = 17));
    TRY("size of copy", copy,
        (ranges[0].size = XF_OP_MAX_COPY_BYTES, op.u.copy.to.count = XF_OP_MAX_COPY_BYTES + 8));
    TRY("value of method", find, search->method = 2);
    TRY("value of levels", copy, op.u.copy.levels = 6);

    TRY("profile of another version", load, offered.version++);
    TRY("profile of zeroes", load, memset(&offered.paging, 0, sizeof(offered) - 8));
    TRY("profile of ones", load, memset(offered.symbol, 0xff, sizeof(offered.symbol)));
    TRY("profile with a wrong offset", load, offered.field[XF_TASK_TASKS] += 8);
    TRY("profile that points into Xen", load, offered.symbol[XF_INIT_TASK] = XEN_TEXT);
    TRY("tag of another boot", find, search->tag++);
    /* The refused profiles have left the first one in place. */
    TRY("valid search", find, (void)0);
    report("searched", search->done);
}

static uint8_t *map(uint64_t phys, int protection)
{
    uint8_t *page = mmap(NULL, PAGE, protection, MAP_SHARED, privcmd, 0);
    int error = 0;
    struct privcmd_map request = {1, domain, (uintptr_t)page, &(uint64_t){phys / PAGE}, &error};

    MUST(ioctl(privcmd, _IOC(_IOC_NONE, 'P', 4, sizeof(request)), &request));
    MUST(error);
    return page + phys % PAGE;
}

static bool read_guest(void *context, uint64_t phys, void *to, uint32_t size)
{
    (void)context;
    return memcpy(to, map(phys, PROT_READ), size);
}

static uint64_t *word_at(uint64_t virt)
{
    struct xf_mapping at;

    MUST(xf_translate(&(struct xf_memory){.read = read_guest}, &profile.paging, virt, &at) - 1);
    return (uint64_t *)map(at.phys, PROT_READ | PROT_WRITE);
}

/* The guest must be paused, and is left as it was. */
static void damage(void)
{
    uint64_t head = profile.symbol[XF_INIT_TASK] + profile.field[XF_TASK_TASKS];
    uint64_t *last_link = word_at(*word_at(head + 8));
    uint8_t *lock = (uint8_t *)word_at(profile.symbol[XF_TASKLIST_LOCK]), unlocked = *lock;

    TRY("load", load, (void)0);
    *last_link = *word_at(head);
    TRY("cyclic", find, (void)0);
    *last_link = XEN_TEXT;
    TRY("broken", find, (void)0);
    report("broken is torn", lookups[0].doubt == XF_DOUBT_TORN);
    *last_link = head;
    *lock = 0xff;
    find();
    report("locked", call());
    *lock = unlocked;
    TRY("mended", find, (void)0);
}

/* Calls without a break, until that fails. */
static void hammer(void)
{
    time_t end = time(NULL) + MAX_HAMMER_SECS;
    long long calls = 0;
    int outcome;

    TRY("load", load, (void)0);
    fflush(stdout);
    do {
        calls++ % 4 ? find() : copy();
        outcome = call();
    } while ((!outcome || outcome == EAGAIN) && time(NULL) < end);
    report("calls", calls);
    report("last", outcome);
}

static void count(void)
{
    begin(XF_OP_COUNT);
    report("outcome", call_until_unlocked());
    report("lookups", op.u.count.lookups);
    report("locked", op.u.count.locked);
    report("too long", op.u.count.too_long);
    report("pauses", op.u.count.pauses);
    report("longest pause", op.u.count.longest_pause_ns);
}

int main(int argc, char **argv)
{
    if (argc < 3)
        return 2;
    privcmd = MUST(open("/dev/xen/privcmd", O_RDWR));
    domain = atoi(argv[2]);
    MUST(mlockall(MCL_CURRENT));
    if (argc == 3)
        count();
    else if (read(MUST(open(argv[3], O_RDONLY)), &profile, sizeof(profile)) != sizeof(profile))
        return 2;
    else
        (!strcmp(argv[1], "misuse") ? misuse : !strcmp(argv[1], "damage") ? damage : hammer)();
    return 0;
}
