"""A throw-away CA, and one certificate of it that servers and clients can both use."""

import ipaddress
import subprocess
from pathlib import Path
from types import SimpleNamespace


def _alternative_name(name):
    try:
        return f"IP:{ipaddress.ip_address(name)}"
    except ValueError:
        return f"DNS:{name}"


def make_certificates(folder, names=("localhost", "127.0.0.1")):
    Path(folder).mkdir(parents=True, exist_ok=True)
    ca, ca_key, cert, key = (Path(folder, name) for name in ("ca.crt", "ca.key", "tls.crt", "tls.key"))
    new = "openssl", "req", "-x509", "-nodes", "-days", "2", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"
    extensions = "basicConstraints=CA:FALSE", f"subjectAltName={','.join(map(_alternative_name, names))}"
    signed = "-CA", ca, "-CAkey", ca_key, *(word for extension in extensions for word in ("-addext", extension))
    for words in (
        ("-subj", "/CN=test CA", "-out", ca, "-keyout", ca_key, "-addext", "keyUsage=critical,keyCertSign"),
        ("-subj", "/CN=test", "-out", cert, "-keyout", key, *signed),
    ):
        subprocess.run([*new, *words], check=True, capture_output=True)
    return SimpleNamespace(ca=ca, cert=cert, key=key)
