"""A link sends under sound ESP or not at all."""

import re
import time

import pytest
from lab import strongswan
from lab.cases import one_quick_row
from lab.paths import REPO
from lab.signals import datagrams
from lab.sites import ALGORITHMS, LINK, PORT
from lab.wiretap import tapping, timed

pytestmark = pytest.mark.link


@pytest.mark.parametrize(
    ("policy", "state", "reason"),
    one_quick_row(
        (None, None, "no IPsec policy"),
        ("", None, "no ESP state"),
        (None, "gcm", "no IPsec policy"),
        (f"proto 17 dport {PORT}", "gcm", "no IPsec policy takes all protocols"),
        ("", "null", "does not encrypt"),
        ("", "gmac", "does not encrypt"),
        ("", "unchecked", "does not authenticate"),
    ),
)
def test_without_sound_esp_nothing_is_sent(sites, policy, state, reason):
    if state:
        sites.add_states(algorithms=state)
    if policy is not None:
        sites.add_policies(only=policy)
    with tapping(sites.a) as capture:
        sites.start_ends(rate="1Mbit")
        sites.a.await_state("no-esp", reason)
        sites.a.run(f"ping -c 1 -W 1 {sites.b.vm}", check=False)
    assert capture == []
    assert sites.a.counters()["refused_packets"] and reason in sites.a.job.output()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "reason"),
    [
        ("proto 1 dir out priority 1", "narrower"),
        ("dir out priority 1", "must require ESP"),
        ("dir out priority 100", "must require ESP"),
        ("dir in priority 1 tmpl proto esp", "need a reqid"),
        ("dir out priority 1 tmpl proto comp tmpl proto esp reqid 7", "must require ESP"),
        ("dir in priority 1 tmpl proto esp reqid 7 level use", "must require ESP"),
    ],
)
def test_a_policy_that_comes_first_and_is_weaker_stops_the_link(sites, policy, reason):
    sites.start_link(rate="1Mbit")
    sites.a.ip(f"xfrm policy add src 192.0.2.0/24 dst 192.0.2.0/24 {policy}")
    sites.a.await_state("no-esp", reason)


@pytest.mark.slow
def test_a_weak_state_that_comes_later_stops_both_ways(sites):
    sites.start_link(rate="1Mbit")
    weak = f"proto esp spi 9999 reqid 7 {ALGORITHMS['null']}"
    sender, receiver = datagrams(sites)
    with sender, receiver:
        sites.b.ip(f"xfrm state add src {sites.b.address} dst {sites.a.address} {weak}")
        before = sites.b.await_state("no-esp", "does not encrypt")["counters"]["received_cells"]
        with tapping(sites.b) as capture:
            sender.send(b"?")
            time.sleep(1)
        assert capture == [] and not list(timed(receiver))
    assert sites.b.counters()["received_cells"] <= before + 1


@pytest.mark.slow
@pytest.mark.matrix
@pytest.mark.parametrize("part", ["policy", "state"])
def test_not_one_cell_leaves_bare_when_ipsec_is_taken_away(sites, part):
    sites.start_link(rate="3Mbit")
    # Until its next check only the kernel stands between the link and the wire.
    with tapping(sites.a) as capture:
        time.sleep(0.3)
        sites.each(lambda site: site.ip(f"xfrm {part} flush"))
        sites.a.await_state("no-esp")
    assert capture and all(packet.is_esp for packet in capture)
    with tapping(sites.a) as capture:
        time.sleep(0.5)
    assert capture == []
    {"policy": sites.add_policies, "state": sites.add_states}[part]()
    sites.await_up()
    sites.transfer(100_000)


@pytest.mark.slow
def test_the_manuals_set_up_works_with_strongswan_and_outlasts_new_keys(sites):
    manual = (REPO / "docs/link.md").read_text()
    swanctl, table = (
        re.search(f"```{kind}\n(.*?)```", manual, re.S)[1] for kind in ("conf", "toml")
    )
    for site, other in sites.ways:

        def own(text, site=site, other=other):
            text = text.replace("198.51.100.10", site.address).replace(
                "203.0.113.20", other.address
            )
            return text.replace("100Mbit", "3Mbit")

        strongswan.start(site, own(swanctl))
        site.pipe("cat >/tmp/link.toml", own(table).encode())
        site.start_link()
        site.await_state("no-esp") if site is sites.a else site.await_state("up")
        site.ip(f"route add {other.lan} via {other.gateway} dev {LINK} onlink")
    sites.await_up()
    with tapping(sites.a) as capture:
        sites.transfer(200_000)
        before = sites.each(lambda site: site.counters()["lost_cells"])
        sites.a.run(f"swanctl --rekey --child {LINK}")
        sites.transfer(1_000_000)
    assert len({packet.packet[20:24] for packet in capture if packet.is_esp}) > 1
    for site, lost in zip(sites.both, before, strict=True):
        # The responder's new state is used a round trip early. A second's gap would cost over 100.
        assert site.counters()["lost_cells"] <= lost + 25 and site.counters()["sessions"] == 1
