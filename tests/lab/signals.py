"""A VM that signals to someone on the wire, and that someone's decoders."""

import itertools
import random
import socket
import time
from typing import NamedTuple

import numpy

from .wiretap import roomy, tapping, timed


class Code(NamedTuple):
    """For a 0 and a 1: when in its slot each packet is sent, from 0 to 1, and its size."""

    slot_secs: float
    symbols: tuple


SIZE = Code(0.025, ([(0.3, 100)], [(0.3, 1200)]))
TIMING = Code(0.030, ([(0.1, 600)], [(0.6, 600)]))
# It keeps its host busy, so that cells leave late.
LOAD = Code(0.050, ([], [(step / 50, 100) for step in range(40)]))


def sleep_until(moment):
    time.sleep(max(0, moment - time.time()))


def datagrams(sites):
    """A sender among A's VMs, and a receiver among B's. Their neighbours are known."""
    with sites.b.inside():
        receiver = roomy(socket.socket(socket.AF_INET, socket.SOCK_DGRAM))
        receiver.bind(("", 0))
    with sites.a.inside():
        sender = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        sender.connect((sites.b.vm, receiver.getsockname()[1]))
    for attempt in range(100):
        sender.send(b"%d" % attempt)
        time.sleep(0.2)
        if b"%d" % attempt in [data for _, data in timed(receiver)]:
            return sender, receiver
    raise TimeoutError("no datagram reaches the other site")


def transmit(sites, code, count):
    """Returns the bits, the time of the first, and the capture."""
    bits = random.Random(1).choices((0, 1), k=count)
    sender, receiver = datagrams(sites)
    with sender, receiver, tapping(sites.a) as capture:
        start = time.time() + 0.2
        for index, bit in enumerate(bits):
            for offset, size in code.symbols[bit]:
                sleep_until(start + (index + offset) * code.slot_secs)
                sender.send(bytes(size))
        time.sleep(0.5)
        arrived = len(list(timed(receiver)))
    # A link that carried nothing would leak nothing.
    assert arrived >= 0.95 * sum(len(code.symbols[bit]) for bit in bits)
    return numpy.array(bits), start, capture


def lateness(capture):
    """Of each packet, against the steady rate that fits best nearby."""
    times = numpy.array([packet.time for packet in capture]) - capture[0].time
    numbers = numpy.arange(len(times))
    offsets = times - numpy.polyval(numpy.polyfit(numbers, times, 1), numbers)
    return offsets - [numpy.median(offsets[max(0, at - 100) : at + 100]) for at in numbers]


def features(capture, start, slot_secs, count):
    """For each slot: packets, bytes, where they lie in it, and how late and uneven they are."""
    times = numpy.array([packet.time for packet in capture]) - start
    sizes, late = numpy.array([len(packet.packet) for packet in capture]), lateness(capture)
    rows = numpy.zeros((count, 6))
    for index, row in enumerate(rows):
        inside = times // slot_secs == index
        if inside.any():
            places = times[inside] % slot_secs
            row[:4] = inside.sum(), sizes[inside].sum(), places.mean(), places.std()
            row[4:] = late[inside].mean(), late[inside].std()
    return rows


def accuracy(bits, start, capture, code):
    """Fits a linear decoder to the first third of the bits, and tries it on the rest."""
    rows, known = features(capture, start, code.slot_secs, len(bits)), len(bits) // 3
    # By rank, so that a stall of the machine does not outweigh all else.
    ranks = (rows[:, None, :] > rows[None, :, :]).mean(axis=1)
    ranks = numpy.column_stack([ranks, numpy.ones(len(bits))])
    weights, *_ = numpy.linalg.lstsq(ranks[:known], 2 * bits[:known] - 1, rcond=None)
    return numpy.mean((ranks[known:] @ weights > 0) == bits[known:])


def chance(count):
    """What guessing exceeds, with that many bits sent, once in 30,000 times."""
    return 0.5 + 4 * 0.5 / (count - count // 3) ** 0.5


class Stretch(NamedTuple):
    start: float
    cell_bytes: int
    cells_per_sec: float


def modes(capture):
    """The modes that a capture shows: runs of one size whose cells come at one rate."""
    found = []
    for size, run in itertools.groupby(capture, lambda packet: len(packet.packet)):
        for times in straight_parts(numpy.array([packet.time for packet in run])):
            half = len(times) // 2
            if times[-1] - times[0] < 0.1 or not half:
                continue
            rate = half / numpy.median(times[-half:] - times[-2 * half : -half])
            # Neighbouring rates are 19% apart.
            is_same = found and found[-1].cell_bytes == size
            if not (is_same and abs(numpy.log(rate / found[-1].cells_per_sec)) < 0.09):
                found.append(Stretch(times[0], size, rate))
    return found


def straight_parts(times, tolerance=0.06):
    """Splits where the count of packets over time bends most, until no part bends."""
    bends = numpy.abs(times - numpy.linspace(times[0], times[-1], len(times)))
    if bends.max() <= tolerance:
        return [times]
    at = bends.argmax()
    return straight_parts(times[: at + 1]) + straight_parts(times[at:])
