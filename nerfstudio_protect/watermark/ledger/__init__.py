"""The ledger: a signed, append-only record of issued copies, stored in an SQLite file beside the key."""

from nerfstudio_protect.watermark.ledger.entries import CopyRecord, Entry, SchemeRecord, get_first_message
from nerfstudio_protect.watermark.ledger.files import compute_original_sha256, compute_sha256, format_path
from nerfstudio_protect.watermark.ledger.store import Ledger, LedgerStatus

__all__ = [
    "CopyRecord",
    "Entry",
    "Ledger",
    "LedgerStatus",
    "SchemeRecord",
    "compute_original_sha256",
    "compute_sha256",
    "format_path",
    "get_first_message",
]
