"""Servers on every address of the target, and a capture of a guest's port."""

import contextlib
import socket
import socketserver
import subprocess
import threading

from .waiting import wait_for


class Server(socketserver.ThreadingTCPServer):
    """`hosts` has the address that each connection came to."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 1024

    def handle_error(self, *_):
        """A client that is blocked leaves in mid-sentence."""


@contextlib.contextmanager
def serving(network, port, talk=lambda _: None, family=socket.AF_INET):
    """`talk` gets each connection as a file. With IPv6 it serves both families."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            server.hosts.append(self.request.getsockname()[0])
            with self.request.makefile("rwb", buffering=0) as connection:
                talk(connection)

    class Bound(Server):
        address_family = family

    with network.at_target():
        server = Bound(("", port), Handler)
    server.hosts = []
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()


def smtp(connection, read_line=lambda _: None):
    connection.write(b"220 lab\r\n")
    for line in connection:
        if line.startswith(b"DATA"):
            connection.write(b"354 go on\r\n")
            while (text := connection.readline()) not in (b".\r\n", b""):
                read_line(text)
        connection.write(b"221 bye\r\n" if line.startswith(b"QUIT") else b"250 ok\r\n")


def http(body):
    def talk(connection):
        while connection.readline().strip():
            pass
        head = f"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.write(head.encode() + body)

    return talk


@contextlib.contextmanager
def running(place, command, **options):
    """A program of the host's, in the namespace that `place` enters."""
    with place():
        process = subprocess.Popen(command.split(), stdin=subprocess.DEVNULL, **options)
    with process:
        try:
            yield process
        finally:
            process.terminate()


def await_listener(place, port):
    def listens():
        with place():
            return subprocess.check_output(["ss", "-Hlntu", f"sport = {port}"])

    wait_for(listens, f"a server on port {port}")


@contextlib.contextmanager
def capturing(interface, path, flags="", place=contextlib.nullcontext):
    command = (
        f"tcpdump -n -Z root --immediate-mode -B 65536 -s 256 -i {interface} -w {path} {flags}"
    )
    with running(place, command, stderr=subprocess.PIPE) as tcpdump:
        next(line for line in tcpdump.stderr if b"listening" in line)
        yield path
