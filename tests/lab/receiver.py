"""A webhook's other end, on the lab's loopback device."""

import http.server
import json
import ssl
import threading

from .kernels import output


class Receiver(http.server.ThreadingHTTPServer):
    """Answers with `statuses` in turn, and then with 200. While `ready` is clear, it hangs."""

    def __init__(self, statuses=(), certificate=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.statuses, self.requests, self.ready = list(statuses), [], threading.Event()
        self.url = f"http{'s' if certificate else ''}://127.0.0.1:{self.server_port}/T0k3n"
        self.ready.set()
        if certificate:
            request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
            key, name = certificate.with_suffix(".key"), "subjectAltName=IP:127.0.0.1"
            output(
                "openssl", *request.split(), "-addext", name, "-keyout", key, "-out", certificate
            )
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, key)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def accepted(self):
        return [alert for status, _, alert in self.requests if status == 200]

    def __exit__(self, *_):
        self.ready.set()
        self.shutdown()
        self.server_close()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        alert = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        self.server.requests.append((status, self.headers, alert))
        self.server.ready.wait()
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass
