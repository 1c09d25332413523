"""The package, under real systemd on Linux 6.1, and other ways to install.

A guest stands in for that host, and the guest that it protects is emulated inside it.
"""

import re
import shlex

import pytest
from lab.agent import Remote
from lab.debian_host import INSTALL, SCAN, Host
from lab.kernels import output
from lab.libvirt import interface
from lab.network import BRIDGE, HOST, HOST6
from lab.paths import REPO
from lab.scans import assert_scan_is_stopped, opens
from lab.sites import ALGORITHMS
from lab.waiting import wait_for


@pytest.fixture(scope="module")
def booted_host(lab_network):
    host = Host(lab_network, "6.1").await_shell().install_and_start()
    yield host
    host.stop()


@pytest.fixture
def host(booted_host, network):
    yield booted_host
    print(booted_host.run("journalctl -u xfilter -n 15 -o cat"))
    listed = "xfilter rule list | tail -n +2 | cut -d' ' -f1"
    booted_host.run(f"for id in $({listed}); do xfilter rule del $id; done", check=False)
    booted_host.run("xfilter vm unprotect web; ip link del br0; ovs-vsctl del-br br1", check=False)
    booted_host.run("for q in root ingress; do tc qdisc del dev tap0 $q; done", check=False)


def join_bridge(host):
    host.run("ip link add br0 up type bridge mcast_snooping 0")
    host.run("ip link set eth0 master br0 && ip link set tap0 master br0")
    return Remote(host)


def join_open_vswitch(host):
    host.run("ovs-vsctl add-br br1 -- add-port br1 eth0 -- add-port br1 tap0")
    return Remote(host)


@pytest.mark.slow
def test_the_unit_stops_a_scan_on_a_bridge_with_few_privileges(host):
    agent = join_bridge(host)
    vm = agent.protect(host.inner)
    assert (vm["ports"][0]["hook"], vm["kernel"]) == ("clsact", host.release), vm
    assert_scan_is_stopped(agent, host.inner, SCAN)

    pid = host.run("systemctl show -P MainPID xfilter")
    bpf, perfmon, ptrace, net_admin, dac_override = (1 << bit for bit in (39, 38, 19, 12, 1))
    effective = int(host.run(f"grep CapEff /proc/{pid}/status").split()[1], 16)
    assert effective == bpf | perfmon | ptrace | net_admin | dac_override
    assert re.search(r"core file size +0 +0", host.run(f"cat /proc/{pid}/limits"))
    assert "xfilter" not in host.run("ss -Hlnptuw")
    assert "attack-confirmed" in host.run("journalctl -u xfilter -p warning -o cat")
    assert {c["check"] for c in agent.json("doctor") if c["status"] != "ok"} == {"hook"}

    host.run("echo 'mode = 1' >>/etc/xfilter/xfilter.toml; ! systemctl reload xfilter")
    # The file ends in the table [metrics], but for comments.
    host.run("""sed -i '$c listen = "127.0.0.1:9473"' /etc/xfilter/xfilter.toml""")
    host.run("systemctl reload xfilter")
    wait_for(lambda: "xfilter" in host.run("ss -Hlnpt"), "the metrics to be served")
    assert host.run("systemctl show -P MainPID xfilter") == pid
    assert "config-refused" in host.run("cat /var/lib/xfilter/alerts.jsonl")
    assert [incident["uid"] for incident in agent.json("incident", "list")] == [501]


@pytest.mark.slow
def test_a_limit_as_libvirt_sets_it_is_kept(host):
    agent = join_bridge(host)
    host.run("tc qdisc add dev tap0 ingress")
    police = "police rate 8kbit burst 10kb mtu 64kb drop flowid :1"
    host.run(f"tc filter add dev tap0 parent ffff: protocol all u32 match u32 0 0 {police}")
    assert agent.protect(host.inner)["ports"][0]["hook"] == "ingress"
    assert_scan_is_stopped(agent, host.inner, SCAN)
    agent.add_rule("deny vm web uid 666")
    host.assert_rate_is_limited()
    agent("vm", "unprotect", "web")
    assert "prio" not in host.run("tc qdisc show dev tap0")
    assert "police" in host.run("tc filter show dev tap0 ingress")


@pytest.mark.slow
def test_open_vswitch_keeps_its_flows_and_gets_its_limit(host):
    agent = join_open_vswitch(host)
    assert agent.protect(host.inner)["ports"][0]["hook"] == "clsact"
    assert_scan_is_stopped(agent, host.inner, SCAN)
    agent.add_rule("deny vm web uid 666")
    host.run(f"ovs-ofctl add-flow br1 ipv6,ipv6_dst={HOST6},actions=drop")
    assert (opens(host.inner, 501), opens(host.inner, 501, HOST6)) == (True, False)

    host.run("ovs-vsctl set Interface tap0 ingress_policing_rate=8 ingress_policing_burst=80")
    assert "rate limit" in agent.await_event("port-clash")["message"]
    wait_for(lambda: agent.vm()["ports"][0]["hook"] == "ingress", "the qdisc to be shared", 60)
    assert not opens(host.inner, 666)
    host.assert_rate_is_limited()
    agent("vm", "unprotect", "web")
    filters = host.run("tc filter show dev tap0 ingress")
    assert "police" in filters and "bpf" not in filters


@pytest.mark.slow
def test_the_unit_follows_libvirt_under_apparmor_and_its_bandwidth_limits(host):
    agent = join_bridge(host)
    limits = "<bandwidth><inbound average='900'/><outbound average='100'/></bandwidth>"
    nics = interface("52:54:00:00:01:01", limits) + interface("52:54:00:00:01:02")
    system = "<memory unit='MiB'>64</memory><os><type arch='x86_64'>hvm</type></os>"
    xml = f"<domain type='qemu'><name>db</name>{system}<devices>{nics}</devices></domain>"
    host.run(f"echo {shlex.quote(' '.join(xml.replace(BRIDGE, 'br0').split()))} >/tmp/db.xml")
    host.run("systemctl start libvirtd && virsh define /tmp/db.xml", timeout=600)
    agent("vm", "protect", "db")
    host.run("virsh start db --paused", timeout=600)
    vm = agent.json("vm", "protect", "db")
    # So its monitor answered, and its memory could be opened.
    assert "still booting" in vm["reason"]
    assert [port["hook"] for port in vm["ports"]] == ["ingress", "clsact"]
    assert agent.events("hook-missed") == []
    profiles = host.run("cat /proc/$(pidof libvirtd)/attr/current; virsh dominfo db")
    assert "libvirtd (enforce)" in profiles and re.search(r"libvirt-\S+ \(enforcing\)", profiles)

    limited, free = (port["name"] for port in vm["ports"])
    earlier = len(agent.events("filter-restored"))
    host.run(f"virsh domiftune db {limited} --live --outbound 200")
    assert agent.await_event("filter-restored", earlier + 1)["vm"] == "db"
    filters = host.run(f"tc filter show dev {limited} ingress; tc filter show dev {limited}")
    assert all(part in filters for part in ("rate 1600Kbit", "xf_from_guest", "xf_to_guest"))
    assert "Exclusivity" in host.run(f"! virsh domiftune db {free} --live --outbound 200")
    agent("vm", "unprotect", "db")
    host.run(f"virsh domiftune db {free} --live --outbound 200 && virsh destroy db")


@pytest.mark.slow
def test_a_links_unit_comes_up_in_real_time_and_its_device_outlasts_it(host):
    near, far = "198.51.100.10", "198.51.100.20"
    host.run("ip netns add far && ip link add wire up type veth peer wire netns far")
    for inside, local, peer in ("", near, far), ("-n far", far, near):
        host.run(f"ip {inside} address add {local}/24 dev wire && ip {inside} link set wire up")
        for way, src, dst in ("out", local, peer), ("in", peer, local):
            esp = f"src {src} dst {dst} proto esp"
            state = f"ip {inside} xfrm state add {esp} spi 1{src[-2:]}0 reqid 1 {ALGORITHMS['gcm']}"
            host.run(re.sub(r"([()])", r"\\\1", state))
            host.run(
                f"ip {inside} xfrm policy add src {src} dst {dst} dir {way} tmpl {esp} reqid 1"
            )
        name = "far" if inside else "near"
        table = f'[link.{name}]\\nlocal="{local}"\\npeer="{peer}"\\nrate="500kbit"\\n'
        host.run(f"printf '{table}' >>/etc/xfilter/xfilter.toml")
    host.run("systemctl start xfilter-link@near")
    other = host.spawn("ip netns exec far xfilter link run far")
    wait_for(lambda: 'link_up{link="near"} 1' in host.run("xfilter metrics"), "the link", 60)
    assert "at real-time priority" in host.run("xfilter link status near")
    host.run("systemctl stop xfilter-link@near && ip link del near")
    assert "near" not in host.run("xfilter link status") and other.stop()


@pytest.mark.slow
def test_an_upgrade_leaves_no_gap_and_removal_detaches(host, network):
    agent = join_bridge(host)
    agent.protect(host.inner)
    agent.add_rule(f"deny ip {HOST} vm web")
    host.inner.spawn(f"stream udp {HOST} 9 1 100000 20", 501)
    before = host.run("systemctl show -P MainPID xfilter")
    host.run(INSTALL, timeout=300)
    assert host.run("systemctl show -P MainPID xfilter") not in (before, "0")
    assert agent.rules()[0]["hits"] and network.probed() == set()

    host.run("dpkg -r xfilter", timeout=300)
    wait_for(network.probed, "the stream to arrive")
    assert "clsact" not in host.run("tc qdisc show") and "xfhold" not in host.run("ip link")
    assert "xfilter" not in host.run("cat /proc/mounts")
    assert host.run("/etc/libvirt/hooks/qemu.d/xfilter web start begin -") == ""


def test_the_packages_program_stops_a_scan_and_its_unit_starts_it(agent, unprotected, tmp_path):
    output("dpkg-deb", "--extract", *(REPO / "target/deb").glob("xfilter_*.deb"), tmp_path)
    unit = (tmp_path / "lib/systemd/system/xfilter.service").read_text()
    agent.program = tmp_path / re.search(r"^ExecStart=/(\S+) agent$", unit, re.M)[1]
    agent.restart().protect(unprotected)
    assert_scan_is_stopped(agent, unprotected)


def test_make_install_gives_a_program_its_manual_and_completions(agent, unprotected, tmp_path):
    output("make", "-C", REPO, "install", f"DESTDIR={tmp_path}")
    agent.program = tmp_path / "usr/local/bin/xfilter"
    agent.restart().protect(unprotected)
    assert_scan_is_stopped(agent, unprotected)
    share = tmp_path / "usr/local/share"
    assert r"\-\-mode" in (share / "man/man1/xfilter-vm-protect.1").read_text()
    complete = "COMP_WORDS=(xfilter pa) COMP_CWORD=1; _xfilter xfilter pa xfilter; echo $COMPREPLY"
    script = f". {share}/bash-completion/completions/xfilter; {complete}"
    assert output("bash", "-c", script) == "pause\n"


def test_the_manuals_program_writes_to_a_ring_with_what_is_installed(tmp_path):
    output("make", "-C", REPO, "install", f"DESTDIR={tmp_path}")
    prefix, ring = tmp_path / "usr/local", tmp_path / "ring"
    source = re.search(r"```c\n(.*?)```", (REPO / "docs/ring.md").read_text(), re.S)[1]
    (tmp_path / "app.c").write_text(source.replace("/run/xfilter-logs/app", str(ring)))
    flags = ["-Wall", "-Wextra", "-Werror", f"-I{prefix}/include", f"-L{prefix}/lib"]
    output("cc", *flags, "-o", tmp_path / "app", tmp_path / "app.c", "-lxf_ring", "-pthread")
    output(tmp_path / "app")
    xfilter = prefix / "bin/xfilter"
    assert output(xfilter, "ring", "tail", ring) == "refused 198.51.100.7\n"
    assert "matches: 0" in output(xfilter, "jail", "test", "suricata", "/dev/null")


@pytest.mark.from_git
def test_a_build_from_a_git_url_stops_the_scan(agent, unprotected):
    agent.program = REPO / "target/from-git/bin/xfilter"
    agent.restart().protect(unprotected)
    assert_scan_is_stopped(agent, unprotected)
