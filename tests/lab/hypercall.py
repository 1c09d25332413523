"""Runs tests/xen/hypercall.c, which calls the patched Xen directly."""

import json


def outcomes(text):
    return json.loads("{" + text.rstrip(",") + "}")


def command(domain, what):
    domain.dom0.run(f"lookups profile {domain.name} >/tmp/profile")
    return f"hypercall {what} {domain.domid} /tmp/profile"


def counts(domain):
    return outcomes(domain.dom0.run(f"hypercall count {domain.domid}"))
