"""Issuing one marked copy of a splat file."""

import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from nerfstudio_protect.errors import InvalidArgumentError
from nerfstudio_protect.splats.formats import (
    check_conversion,
    check_writable,
    get_output_suffix,
    read_splats,
    resolve_output_path,
)
from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.watermark.issuer import Buyer, Issuer, Original, log_omissions
from nerfstudio_protect.watermark.keys import Key
from nerfstudio_protect.watermark.schemes import KEYED, Scheme


@dataclass(frozen=True)
class Copy:
    """A marked copy that was written, read back and recorded."""

    path: Path | None
    """None if the copy was written to a file object."""
    payload: int
    sha256: str
    gaussian_count: int
    non_finite_count: int
    """Rows with NaN or an infinite position, scale or color, which were copied unmarked."""
    trial_detections: tuple[bool, ...]
    """See `MarkResult.trial_detections`."""


def embed(
    source: str | Path,
    output: str | Path | BinaryIO,
    key: Key,
    message: str | None = None,
    payload: int | None = None,
    scheme: Scheme = KEYED,
    *,
    format: str | None = None,
    overwrite: bool = False,
    radiance: bool = True,
) -> Copy:
    """Write a copy of a splat file that is watermarked for one buyer, and record it in the key's ledger.

    Args:
        source: Path of the unmarked scene. Keep it unchanged, because detecting the radiance layer needs it.
        output: A path, whose suffix selects the format, or a binary file object. Nothing is written to it until the
            copy has been read back and recorded.
        key: Secret key from `load_key` or `create_key`.
        message: Buyer identifier, from which the payload is derived. Excludes `payload`.
        payload: Integer below `2 ** scheme.bits`. Excludes `message`.
        scheme: Scheme of the native layer.
        format: For a file object, the suffix of the format to write, such as "spz". Defaults to that of `source`.
        overwrite: Whether to replace an existing `output` that is not this buyer's copy of `source`.
        radiance: Whether to add the radiance layer, which survives screenshots and retraining.

    Returns:
        The path, payload, hash and Gaussian counts of the copy.

    Raises:
        InvalidArgumentError: The buyer or the output format is invalid.
        UnreadableFileError: `source` cannot be read.
        OutputExistsError: `output` exists, and the overwrite policy protects it.
        LedgerError: The ledger is missing, read-only, modified, or belongs to another key.
        ConflictingMarkError: `source` contains this key's mark for another buyer.
        EmbeddingError: The output format cannot store the scene, or the mark was not detected in the copy.
    """
    issuer = Issuer(key, scheme, overwrite=overwrite, radiance=radiance)
    buyer = issuer.resolve_buyer(message, payload)
    original = Original.from_path(Path(source))
    if isinstance(output, str | os.PathLike):
        if format is not None:
            raise InvalidArgumentError(f"format={format!r} applies to a file object; the suffix of {output} is used")
        path = resolve_output_path(Path(output))
        check_writable(path, original.path)
        issuer.validate_output(original, buyer, path)
        return _issue_copy(issuer, read_splats(source), original, buyer, path, recorded_path=path)
    splats = read_splats(source)
    with tempfile.TemporaryDirectory() as temp_directory:
        path = Path(temp_directory, f"copy.{(format or get_output_suffix(splats)).removeprefix('.')}")
        check_writable(path)
        copy = _issue_copy(issuer, splats, original, buyer, path, recorded_path=None)
        with path.open("rb") as file:
            shutil.copyfileobj(file, output)
        return copy


def _issue_copy(
    issuer: Issuer, splats: Splats, original: Original, buyer: Buyer, output: Path, recorded_path: Path | None
) -> Copy:
    omissions = check_conversion(splats, output)
    with ThreadPoolExecutor(1) as executor:
        conflict_check = executor.submit(issuer.check_unmarked, splats, [buyer], str(original.path), original.sha256)
        if issuer.scheme.capabilities.uses_torch:  # Such a scheme takes minutes, which a conflict would waste.
            conflict_check.result()
        result = issuer.mark_scene(splats, original, buyer, output)
        conflict_check.result()
    log_omissions(original, omissions)
    with issuer.stage_copy(original, buyer, output) as temp_path:
        sha256 = issuer.write_copy(result.splats, temp_path, buyer, output).sha256
        issuer.record_copy(original, buyer, recorded_path, sha256, result.layers)
    non_finite_count = int((~result.splats.get_finite_mask()).sum())
    return Copy(recorded_path, buyer.payload, sha256, len(result.splats), non_finite_count, result.trial_detections)
