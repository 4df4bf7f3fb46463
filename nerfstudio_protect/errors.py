"""Exceptions that report invalid input, and escaping of untrusted text."""

import re

_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""C0 and C1 controls, line separators, bidirectional overrides, and surrogates from undecodable file names."""


def escape_control_characters(text: str) -> str:
    """Return `text` as one line, with each control character replaced by its backslash escape."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


class ProtectError(Exception):
    """Base class of all errors that invalid input causes. `str(error)` is one line without control characters."""

    def __str__(self) -> str:
        return escape_control_characters(super().__str__())


class InvalidArgumentError(ProtectError, ValueError):
    """An argument is out of range, malformed, or incompatible with another argument."""


class UnreadableFileError(ProtectError):
    """An input file is missing, corrupt, of an unsupported format, or exceeds a documented limit."""


class OutputExistsError(ProtectError):
    """An output path names a file that the overwrite policy does not allow to be replaced."""


class KeyFileError(ProtectError):
    """A key file is missing, corrupt, or of a newer format version."""


class LedgerError(ProtectError):
    """A ledger is missing, locked, modified, or belongs to another key."""


class ConflictingMarkError(ProtectError):
    """The scene to be marked already contains a watermark for another buyer."""


class EmbeddingError(ProtectError):
    """The output cannot store the scene, or the watermark was not detected in it after writing."""


class IncompleteSearchError(ProtectError):
    """No watermark was found, but part of the search could not run, for example because an original is missing."""


class ClaimError(ProtectError):
    """A claim is malformed, or its signature, hashes or timestamp tokens are invalid."""


class ModelLoadError(ProtectError):
    """A pretrained model cannot be downloaded or constructed."""


class RunError(ProtectError):
    """A nerfstudio run is missing, unfinished, or incompatible with the operation."""
