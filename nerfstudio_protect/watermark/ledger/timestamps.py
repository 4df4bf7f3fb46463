"""RFC 3161 timestamp tokens. `request_token` is the only function of the watermark that uses the network."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from pathlib import Path

from cryptography import x509
from rfc3161_client import (
    HashAlgorithm,
    TimestampRequestBuilder,
    TimeStampResponse,
    VerificationError,
    VerifierBuilder,
    decode_timestamp_response,
)

from nerfstudio_protect.errors import LedgerError, UnreadableFileError

REQUEST_TIMEOUT_SECONDS = 20
MAX_TOKEN_BYTES = 1 << 16


@dataclass(frozen=True)
class Timestamp:
    """The content of a token."""

    time: datetime
    authority: str
    """Subject of the certificate that signed the token."""
    is_trusted: bool
    """Whether the signature was verified up to a trusted certificate. If not, the token is unauthenticated."""
    entry_count: int
    """Number of ledger entries that the token covers."""


def read_certificates(paths: Iterable[str | Path]) -> list[x509.Certificate]:
    """Read the certificates of the timestamp authorities that the user trusts.

    Args:
        paths: PEM files, each with one or more root certificates.

    Returns:
        The certificates of all files.

    Raises:
        UnreadableFileError: A file is missing or contains no PEM certificate.
    """
    certificates = []
    for path in paths:
        try:
            certificates += x509.load_pem_x509_certificates(Path(path).read_bytes())
        except OSError as error:
            raise UnreadableFileError(f"cannot read the certificate {path}: {error.strerror}") from None
        except ValueError:
            raise UnreadableFileError(f"cannot read the certificate {path}: expected PEM format") from None
    return certificates


def request_token(url: str, data: bytes) -> bytes:
    """Request a token for `data`. The authority receives only its SHA-256 and a nonce.

    Args:
        url: HTTP or HTTPS address of a timestamp authority.
        data: The bytes to timestamp.

    Returns:
        The DER-encoded TimeStampResp, which `check_token` verifies.

    Raises:
        LedgerError: The authority is unreachable, or its response does not grant this request.
    """
    import requests

    request = TimestampRequestBuilder().data(data).hash_algorithm(HashAlgorithm.SHA256).build()
    try:
        with requests.post(
            url,
            request.as_bytes(),
            headers={"Content-Type": "application/timestamp-query"},
            timeout=REQUEST_TIMEOUT_SECONDS,
            allow_redirects=False,
            stream=True,
        ) as response:
            token = b"".join(islice(response.iter_content(1), MAX_TOKEN_BYTES))
    except requests.RequestException as error:
        raise LedgerError(f"cannot reach the timestamp authority {url}: {type(error).__name__}") from None
    if response.status_code != requests.codes.ok:
        raise LedgerError(f"the timestamp authority {url} returned HTTP status {response.status_code}")
    try:
        is_granted = decode_timestamp_response(token).tst_info.nonce == request.nonce
    except ValueError:
        is_granted = False
    if not is_granted:
        raise LedgerError(f"the response of {url} is not an RFC 3161 token for this request")
    return token


def check_token(
    token: bytes, root: bytes, entry_count: int, trusted_certificates: Sequence[x509.Certificate] = ()
) -> Timestamp | None:
    """Parse an untrusted token, and verify it against `trusted_certificates`.

    Args:
        token: DER-encoded TimeStampResp.
        root: The Merkle root that the token is expected to cover.
        entry_count: Number of entries under `root`.
        trusted_certificates: Root certificates from `read_certificates`.

    Returns:
        The timestamp, or None if `token` is malformed or its message imprint does not match `root`.
    """
    digest = hashlib.sha256(root).digest()
    try:
        response = decode_timestamp_response(token)
        if response.tst_info.message_imprint.message != digest:
            return None
        (signer,) = response.signed_data.signer_infos
        certificates = map(x509.load_der_x509_certificate, response.signed_data.certificates)
        (subject,) = (
            certificate.subject.rfc4514_string()
            for certificate in certificates
            if (certificate.issuer, certificate.serial_number) == (signer.issuer, signer.serial_number)
        )
        is_trusted = _is_trusted(response, digest, trusted_certificates)
        return Timestamp(response.tst_info.gen_time, subject, is_trusted, entry_count)
    except (ValueError, TypeError, KeyError, x509.InvalidVersion):
        return None


def _is_trusted(response: TimeStampResponse, digest: bytes, certificates: Sequence[x509.Certificate]) -> bool:
    try:
        return bool(certificates) and VerifierBuilder(roots=list(certificates)).build().verify(response, digest)
    except VerificationError:
        return False
