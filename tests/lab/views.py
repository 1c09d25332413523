"""A guest's processes and sockets as its own /proc shows them, and as xFilter does."""

import ipaddress
import re
import struct

from .waiting import wait_for

TABLES = {"tcp": "tcp", "tcp6": "tcp", "udp": "udp", "udp6": "udp"}
TABLES |= {"icmp": "icmp", "icmp6": "icmp", "raw": "raw", "raw6": "raw"}
STATES = {
    1: "established",
    2: "syn-sent",
    5: "fin-wait-2",
    7: "close",
    8: "close-wait",
    10: "listen",
}


def short(comm):
    """/proc adds to the names of kernel threads what their task does not hold."""
    return "kworker" if comm.startswith("kworker/") else comm[:15]


def own_processes(guest):
    # The shell expands the pattern and becomes grep, so one process is to be left out.
    lines = guest.run("echo $$; exec grep -sE '^(Name|Uid):' /proc/[0-9]*/status").splitlines()
    text = "\n".join(lines[1:])
    found = re.findall(r"/proc/(\d+)/status:Name:\t(.*)\n/proc/\1/status:Uid:\t(\d+)", text)
    return {(int(pid), int(uid), short(comm)) for pid, comm, uid in found if pid != lines[0]}


def endpoint(text):
    address, port = text.split(":")
    words = struct.iter_unpack(">I", bytes.fromhex(address))
    ip = ipaddress.ip_address(b"".join(struct.pack("<I", *word) for word in words))
    return getattr(ip, "ipv4_mapped", None) or ip, int(port, 16)


def own_sockets(guest):
    holders = {}
    for pid, listing in re.findall(
        r"/proc/(\d+)/fd:\n(.*?)(?:\n\n|\Z)",
        guest.run("ls -l --color=never /proc/[0-9]*/fd", check=False),
        re.S,
    ):
        for inode in re.findall(r"socket:\[(\d+)\]", listing):
            holders.setdefault(int(inode), []).append(int(pid))
    sockets = set()
    for table, proto in TABLES.items():
        for fields in map(str.split, guest.run(f"cat /proc/net/{table}").splitlines()[1:]):
            if (inode := int(fields[9])) in holders:
                (ip, port), (peer, peer_port) = endpoint(fields[1]), endpoint(fields[2])
                remote = (None, None) if peer.is_unspecified else (str(peer), peer_port)
                state = STATES[int(fields[3], 16)] if proto == "tcp" else None
                sockets.add((inode, proto, state, str(ip), port, *remote, min(holders[inode])))
    for fields in map(str.split, guest.run("cat /proc/net/packet").splitlines()[1:]):
        inode = int(fields[8])
        sockets.add(
            (inode, "packet", None, None, int(fields[3], 16), None, None, min(holders[inode]))
        )
    return sockets


def assert_same_processes(agent, guest):
    differences = []

    def agree():
        ours = {(p["pid"], p["uid"], short(p["comm"])) for p in agent.json("ps", "web")}
        differences.append(ours ^ own_processes(guest))
        # Kernel workers come and go between the two looks, but not every time.
        assert len(differences) < 5, differences
        return not differences[-1] and ours

    return wait_for(agree, "the same processes")


def assert_same_sockets(agent, guest):
    fields = [
        "inode",
        "proto",
        "state",
        "local_ip",
        "local_port",
        "remote_ip",
        "remote_port",
        "pid",
    ]
    ours = {tuple(socket[field] for field in fields) for socket in agent.json("sockets", "web")}
    assert ours == own_sockets(guest)
    return ours
