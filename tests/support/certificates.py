"""A throwaway certificate authority."""

import subprocess

from tests.support.programs import require_program


class Authority:
    def __init__(self, folder):
        folder.mkdir(parents=True)
        self._folder = folder
        self.cert, self._key = self._create("authority")

    def issue(self, name, hosts="DNS:localhost,IP:127.0.0.1"):
        """The paths of a certificate, good for a server or a client, and of its key."""
        options = ["-CA", self.cert, "-CAkey", self._key, "-addext", f"subjectAltName={hosts}"]
        return self._create(name, *options, "-addext", "basicConstraints=CA:false")

    def _create(self, name, *options):
        cert, key = self._folder / f"{name}.crt", self._folder / f"{name}.key"
        command = [require_program("openssl"), "req", "-x509", "-nodes", "-subj", f"/CN={name}"]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-out", cert]
        subprocess.run([*command, "-keyout", key, *options], check=True, capture_output=True)
        return cert, key
