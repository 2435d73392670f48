"""Self-signed certificates, which openssl makes."""

import shutil
import subprocess

OPENSSL_CONFIG = """
[req]
prompt = no
distinguished_name = name
x509_extensions = extensions
[name]
CN = Test
[extensions]
basicConstraints = CA:true
subjectAltName = {}
"""


def make_certificate(folder, *names, addresses=()):
    """The paths of a self-signed certificate for these host names and IP addresses, and of its key."""
    config, certificate, key = (folder / name for name in ("openssl.cnf", "certificate.pem", "key.pem"))
    subjects = [*(f"DNS:{name}" for name in names), *(f"IP:{address}" for address in addresses)]
    config.write_text(OPENSSL_CONFIG.format(", ".join(subjects)))
    options = ["-newkey", "rsa:2048", "-nodes", "-days", "2", "-keyout", key.name, "-out", certificate.name]
    command = [shutil.which("openssl"), "req", "-x509", "-config", config.name, *options]
    subprocess.run(command, cwd=folder, check=True, capture_output=True, stdin=subprocess.DEVNULL)
    return certificate, key
