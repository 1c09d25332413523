"""Many idle VMs. One real guest stands for all: each is another tap and monitor of its QEMU."""

import contextlib
import tempfile
from pathlib import Path
from types import SimpleNamespace

from .guest import Guest, Shape
from .network import ip


@contextlib.contextmanager
def crowd(network, kernel, count):
    """Yields the guest, and the ports. Each can be protected as if it were a guest."""
    folder = Path(tempfile.mkdtemp(prefix="ports-"))
    ports = [SimpleNamespace(tap=f"idle{it}", qmp=folder / str(it)) for it in range(count)]
    ip("".join(f"tuntap add {port.tap} mode tap\n" for port in ports))
    arguments = []
    for port in ports:
        arguments += ["-netdev", f"tap,id={port.tap},ifname={port.tap},script=no,downscript=no"]
        arguments += ["-netdev", f"hubport,id=to-{port.tap},hubid=0,netdev={port.tap}"]
        arguments += ["-qmp", f"unix:{port.qmp},server=on,wait=off"]
    guest = Guest(network, Shape(kernel, more=tuple(arguments)))
    try:
        yield guest.await_shell(), ports
    finally:
        guest.stop()
        ip("".join(f"link delete {port.tap}\n" for port in ports))
