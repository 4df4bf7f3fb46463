"""An RFC 3161 timestamp authority on localhost. OpenSSL signs its tokens, independently of the library under test."""

import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

OPENSSL_CONFIG = """
[req]
distinguished_name = empty
[empty]
[root_extensions]
basicConstraints = critical, CA:TRUE
keyUsage = critical, keyCertSign
[signer_extensions]
basicConstraints = critical, CA:FALSE
extendedKeyUsage = critical, timeStamping
[tsa]
default_tsa = test_tsa
[test_tsa]
serial = serial.txt
signer_cert = signer.pem
signer_key = signer.key
signer_digest = sha256
default_policy = 1.2.3.4
digests = sha256, sha384, sha512
ess_cert_id_alg = sha256
"""


@dataclass
class TimestampAuthority:
    url: str
    certificate_path: Path
    """The root certificate, in PEM."""
    request_count: int = 0
    transform_token: Callable[[bytes], bytes] = bytes
    """Applied to each response body, to simulate a faulty authority."""
    http_status: int = 200


@contextmanager
def run_timestamp_authority(directory: Path) -> Iterator[TimestampAuthority]:
    """Create new certificates in `directory`, and serve tokens on a free port of 127.0.0.1."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "openssl.cnf").write_text(OPENSSL_CONFIG)

    def run_openssl(command, stdin=b""):
        arguments = ["openssl", *command.split(), "-config", "openssl.cnf"]
        return subprocess.run(arguments, input=stdin, cwd=directory, capture_output=True, check=True).stdout

    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 30"
    run_openssl(f"{request} -subj /CN=TestRoot -extensions root_extensions -keyout root.key -out root.pem")
    run_openssl(
        f"{request} -subj /CN=TestAuthority -extensions signer_extensions -keyout signer.key -out signer.pem "
        "-CA root.pem -CAkey root.key"
    )

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            authority.request_count += 1
            query = self.rfile.read(int(self.headers["Content-Length"]))
            body = authority.transform_token(run_openssl("ts -reply -queryfile /dev/stdin", query))
            self.send_response(authority.http_status)
            self.send_header("Content-Type", "application/timestamp-reply")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        authority = TimestampAuthority(f"http://127.0.0.1:{server.server_port}", directory / "root.pem")
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        try:
            yield authority
        finally:
            server.shutdown()
            thread.join()
