import os

import pytest
from lab.agent import Agent
from lab.guest import Guest, Shape
from lab.libvirt import Libvirt
from lab.network import Network

KERNELS = os.environ.get("XFILTER_LAB_KERNELS", "").split(",")


def pytest_addoption(parser):
    parser.addoption(
        "--matrix", action="store_true", help="add the slow tests, and use every kernel"
    )


def pytest_configure(config):
    if KERNELS == [""]:
        pytest.exit("These tests run inside the lab; use make test.", returncode=2)


def pytest_generate_tests(metafunc):
    if "kernel" in metafunc.fixturenames:
        marked = metafunc.definition.get_closest_marker
        on_all = marked("every_kernel") or (marked("matrix") and metafunc.config.option.matrix)
        unfit = [mark.args[0] for mark in metafunc.definition.iter_markers("kernels_except")]
        kernels = [kernel for kernel in KERNELS if kernel not in unfit]
        metafunc.parametrize("kernel", kernels if on_all else kernels[:1])


def pytest_collection_modifyitems(config, items):
    if not config.option.matrix:
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    report = (yield).get_result()
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"


@pytest.fixture(scope="session")
def lab_network():
    return Network()


@pytest.fixture
def network(lab_network):
    lab_network.forget()
    return lab_network


@pytest.fixture(scope="session")
def booted():
    """Guests that are booted once and shared, by shape."""
    guests = {}
    yield guests
    for guest in guests.values():
        guest.stop()


@pytest.fixture
def shared_guest(booted, network):
    used = []

    def of(shape):
        if shape not in booted:
            booted[shape] = Guest(network, shape).await_shell()
        used.append(shape)
        return booted[shape]

    yield of
    for shape in used:
        # One that does not come clean is not handed to the next test.
        guest = booted.pop(shape)
        guest.end_jobs()
        booted[shape] = guest


@pytest.fixture
def own_guest(network):
    """Starts guests that last for one test, without waiting for them to boot."""
    guests = []

    def start(shape):
        guests.append(Guest(network, shape))
        return guests[-1]

    yield start
    for guest in guests:
        guest.stop()


@pytest.fixture
def agent():
    agent = Agent().start()
    yield agent
    print(*agent.log.read_text().splitlines()[-12:], sep="\n")
    agent.close()


@pytest.fixture
def unprotected(agent, shared_guest, kernel):
    """It comes after the agent, so that its jobs are ended while they are still filtered."""
    return shared_guest(Shape(kernel))


@pytest.fixture
def guest(agent, unprotected):
    """A guest that is protected under the name "web"."""
    vm = agent.protect(unprotected)
    assert vm["kernel"] == unprotected.release, vm["reason"]
    return unprotected


@pytest.fixture(scope="session")
def libvirtd(lab_network):
    daemon = Libvirt()
    yield daemon
    daemon.stop()


@pytest.fixture
def libvirt(libvirtd, agent, network):
    """A libvirtd whose hook reaches the agent. Its domains last for one test."""
    libvirtd.serve(agent)
    yield libvirtd
    libvirtd.remove_domains()
