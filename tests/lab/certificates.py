"""Certificates for the lab's loopback address."""

import tempfile
from pathlib import Path

from .kernels import output

REQUEST = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
LEAF = ["basicConstraints=CA:FALSE", "subjectAltName=IP:127.0.0.1"]


class Authority:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="authority-"))
        self.certificate, self.key = self._make(self.folder.name)

    def _make(self, name, *flags):
        certificate, key = self.folder / f"{name}.crt", self.folder / f"{name}.key"
        output(
            *REQUEST.split(), "-subj", f"/CN={name}", "-out", certificate, "-keyout", key, *flags
        )
        return certificate, key

    def issue(self, name):
        """Returns the certificate and its key."""
        extensions = [word for extension in LEAF for word in ("-addext", extension)]
        return self._make(name, "-CA", self.certificate, "-CAkey", self.key, *extensions)
