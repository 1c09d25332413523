"""The ring's library under stress, and its commands."""

import json
import os
import random
import subprocess

import pytest
from lab.agent import Agent
from lab.kernels import output
from lab.paths import REPO, XFILTER
from lab.waiting import wait_for

xfilter = Agent()


def built(folder, name, *flags):
    ring = REPO / "dom0-agent/ring"
    flags = ["-O1", "-g", "-Wall", "-Wextra", "-Werror", "-pthread", f"-I{ring}/include", *flags]
    output("cc", *flags, "-o", folder / name, *ring.glob("src/*.c"), ring / f"tests/{name}.c")
    return folder / name


@pytest.fixture(scope="module")
def threads(tmp_path_factory):
    return built(tmp_path_factory.mktemp("ring"), "threads", "-fsanitize=thread")


@pytest.fixture(scope="module")
def kills(tmp_path_factory):
    return built(tmp_path_factory.mktemp("ring"), "kills")


@pytest.fixture
def ring(tmp_path):
    return tmp_path / "ring"


@pytest.mark.parametrize("mode", ["keep", "retry", "overwrite"])
def test_threads_get_each_record_whole_or_count_it_with_no_race(threads, ring, mode):
    # ThreadSanitizer cannot lay out its memory under the randomisation of newer kernels.
    readers = output("setarch", "-R", threads, ring, mode, "15000").splitlines()
    assert len(readers) == 2
    for reader in map(json.loads, readers):
        assert reader["delivered"] + reader["lost"] == 4 * 15000
        assert reader["delivered"] > 0 and reader["missing"] == reader["lost"]
        if mode == "retry":
            assert reader["lost"] == 0 and reader["busy_intakes"] > 1


@pytest.mark.parametrize("mode", ["keep", "overwrite"])
def test_processes_killed_at_random_leave_each_record_whole_or_counted(kills, ring, mode):
    readers = output(kills, ring, mode, "600").splitlines()
    assert readers
    for reader in map(json.loads, readers):
        assert reader["returned"] <= reader["records"] <= reader["begun"]
        assert reader["delivered"] > 1000 and reader["behind"] == 0
        # What a reader took just before it was killed may be counted as lost too.
        assert 0 <= reader["delivered"] + reader["lost"] - reader["records"] <= 600 * 16


def numbered(numbers):
    return "".join(f"line {number}\n" for number in numbers)


def test_a_named_reader_goes_on_where_it_stopped(ring, tmp_path):
    copy = tmp_path / "copy"
    for numbers in range(100), range(100, 300):
        xfilter("ring", "write", ring, input=numbered(numbers).replace("\n", "\r\n"))
        xfilter("ring", "tail", ring, "--reader", "copy", "--output", copy)
    assert copy.read_text() == xfilter("ring", "tail", ring) == numbered(range(300))
    xfilter("ring", "write", ring, input="no newline")
    stat = xfilter.json("ring", "stat", ring)
    assert (stat["records"], stat["writers"]) == (301, 0)
    assert stat["readers"] == [{"name": "copy", "attached": False, "behind": 1, "lost": 0}]
    xfilter("ring", "forget", ring, "copy")
    assert xfilter.json("ring", "stat", ring)["readers"] == []


def test_a_dead_reader_blocks_no_writer_and_learns_what_it_lost(ring):
    xfilter("ring", "write", ring, "--segment-size", "4KiB", input="first\n")
    command = [XFILTER, "ring", "tail", ring, "--follow", "--reader", "dead"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as reader:
        wait_for(
            lambda: [it["behind"] for it in xfilter.json("ring", "stat", ring)["readers"]] == [0],
            "the reader to catch up",
        )
        reader.kill()
    xfilter("ring", "write", ring, input=numbered(range(5000)))
    done = xfilter.attempt("ring", "tail", ring, "--reader", "dead")
    lost = int(done.stderr.split()[-1])
    assert 0 < lost < 5000 and done.stdout == numbered(range(lost, 5000))


def test_a_line_that_is_too_long_is_counted_and_not_cut(ring):
    done = xfilter.attempt("ring", "write", ring, input=f"a\n{'x' * 70_000}\nb\n")
    assert done.returncode == 1 and done.stderr.endswith(": 1\n")
    done = xfilter.attempt("ring", "tail", ring)
    assert (done.stdout, done.stderr) == ("a\nb\n", "xfilter: records lost: 1\n")


def test_a_damaged_record_is_lost_and_hides_no_later_one(ring):
    xfilter("ring", "write", ring, input="damaged\n")
    with ring.open("r+b") as file:
        file.seek(file.read().index(b"damaged") - 16)
        file.write((1 << 40).to_bytes(8, "little"))
    done = xfilter.attempt("ring", "tail", ring, "--reader", "copy")
    assert (done.stdout, done.stderr) == ("", "xfilter: records lost: 1\n")
    xfilter("ring", "write", ring, input="whole\n")
    assert xfilter("ring", "tail", ring, "--reader", "copy") == "whole\n"


def test_what_is_no_ring_is_refused_and_left_alone(ring, tmp_path):
    xfilter("ring", "write", ring, input="")
    whole = ring.read_bytes()
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "link").symlink_to(ring)
    files = {"empty": b"", "noise": random.Random(1).randbytes(9000), "cut": whole[:9000]}
    files["newer"] = whole[:8] + b"\x02" + whole[9:]
    for name, contents in files.items():
        (tmp_path / name).write_bytes(contents)
    for name in *files, "fifo", "link":
        done = xfilter.attempt("ring", "write", tmp_path / name, input="a\n")
        assert done.returncode == 1 and "cannot open the ring" in done.stderr
        assert ("layout" in done.stderr) == (name == "newer"), done.stderr
    assert {name: (tmp_path / name).read_bytes() for name in files} == files


def test_a_ring_of_each_layout_opens_whole(ring):
    with ring.open("wb") as file:
        for row in (REPO / "tests/fixtures/ring-1.hex").read_text().splitlines():
            offset, contents = row.split()
            file.seek(int(offset, 16))
            file.write(bytes.fromhex(contents))
    assert xfilter("ring", "tail", ring, "--reader", "copy") == "second\nthird\n"
    assert xfilter("ring", "tail", ring) == "first\nsecond\nthird\n"
