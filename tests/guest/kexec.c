/* kexec KERNEL INITRD COMMAND_LINE: boots another kernel without going through the firmware. */
#include "net.h"

#include <fcntl.h>
#include <sys/reboot.h>
#include <sys/syscall.h>

int main(int argc, char **argv)
{
    if (argc != 4)
        errx(2, "usage: kexec KERNEL INITRD COMMAND_LINE");
    MUST(syscall(SYS_kexec_file_load, MUST(open(argv[1], O_RDONLY)), MUST(open(argv[2], O_RDONLY)),
                 strlen(argv[3]) + 1, argv[3], 0));
    return MUST(reboot(RB_KEXEC));
}
