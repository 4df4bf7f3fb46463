"""The evidence page: one self-contained HTML file for a marketplace's trust team.

The page contains no local path, and no work or buyer other than those of its matches.
"""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from PIL import Image

from nerfstudio_protect import __version__
from nerfstudio_protect.errors import IncompleteSearchError, escape_control_characters
from nerfstudio_protect.utils.atomic_write import atomic_write
from nerfstudio_protect.utils.html import encode_data_uri, render_page
from nerfstudio_protect.utils.images import RGBImage
from nerfstudio_protect.watermark import formatting
from nerfstudio_protect.watermark.keys import Key
from nerfstudio_protect.watermark.report_images import IMAGE_SIZE, render_comparison, render_location
from nerfstudio_protect.watermark.suspect_verifier import Failure
from nerfstudio_protect.watermark.suspects import Suspect
from nerfstudio_protect.watermark.verdicts import Attribution, Verdict
from nerfstudio_protect.watermark.work_identification import identify_work

Section = dict[str, Any]

TITLE = "Watermark verification report"
HEADER_BYTE_COUNT = 1024
NUMBER_NAMES_BY_EXPONENT = {
    24: "a trillion trillion",
    18: "a billion billion",
    12: "a trillion",
    9: "a billion",
    6: "a million",
}
"""The keys are base-10 exponents, in descending order."""


def describe(verdict: Verdict | Failure) -> Section:
    """Render the section of the evidence page for one suspect.

    A native match is aligned to the buyer's works, to identify the work and to show both from one camera.

    Args:
        verdict: A result of `verify` or of `Verifier.iter_results`.

    Returns:
        A JSON value for `write_report`, with images as data URIs.
    """
    if isinstance(verdict, Failure):
        return _describe_failure(verdict)
    attributions = [identify_work(verdict.suspect, attribution) for attribution in verdict.attributions]
    matches = [describe_attribution(verdict.suspect, attribution) for attribution in attributions]
    return create_section(verdict.suspect, verdict.status.value, matches)


def create_section(suspect: Suspect, summary: str, matches: list[Section]) -> Section:
    """Return the section of `suspect`, with the `summary` of its verdict and results of `describe_attribution`."""
    name = escape_control_characters(suspect.base_name)
    return {"name": name, "sha256": suspect.sha256, "summary": summary, "failed": False, "matches": matches}


def describe_attribution(suspect: Suspect, attribution: Attribution) -> Section:
    """Return the metadata and the images of one match in `suspect`, as a JSON value."""
    match, work, entry = attribution.match, attribution.work, attribution.entry
    original_image, suspect_image = render_comparison(suspect, attribution)
    return {
        "kind": suspect.kind,
        "layer": match.layer,
        "message": attribution.message and escape_control_characters(attribution.message),
        "payload": match.payload_hex,
        "public_key": match.key.public_key.hex() if match.key else attribution.key_name,
        "work": work and escape_control_characters(work.name),
        "issued": entry and entry.issued[:10],
        "original_sha256": work and work.sha256,
        "copy_sha256": entry and entry.output_sha256,
        "timestamps": [formatting.format_timestamp(timestamp) for timestamp in attribution.timestamps],
        "probability": _format_probability_in_words(match.log10_p),
        "warning": formatting.format_weak_warning(attribution),
        "extent": formatting.format_extent(attribution, suspect),
        "is_registered": bool(attribution.detection or attribution.alignment),
        "original_image": None if original_image is None else _encode_thumbnail(original_image),
        "suspect_image": None if suspect_image is None else _encode_thumbnail(suspect_image),
        "location_images": [encode_data_uri(image) for image in render_location(suspect, attribution)],
        "decoded_image": None if match.image is None else encode_data_uri(match.image),
        "third_party_check": None,
    }


def render_report(
    sections: Sequence[Section], claimant: str | None = None, url: str | None = None, hide_buyer: bool = False
) -> bytes:
    """Return the evidence page as UTF-8. The arguments are those of `write_report`."""
    return render_page(
        "evidence.html",
        title=TITLE,
        sections=sections,
        claimant=claimant and escape_control_characters(claimant),
        url=url and escape_control_characters(url),
        hide_buyer=hide_buyer,
        created=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        version=__version__,
    ).encode()


def write_report(
    path: str | Path,
    keys: Sequence[Key],
    sections: Sequence[Section],
    *,
    claimant: str | None = None,
    url: str | None = None,
    hide_buyer: bool = False,
    overwrite: bool = False,
) -> None:
    """Write the evidence page atomically. An earlier evidence page at `path` is replaced.

    Args:
        path: The HTML file to write.
        keys: The verification keys. Their files are never replaced, and the page contains no key material.
        sections: Results of `describe`.
        claimant: The name of the party that presents the page.
        url: The URL at which the suspects were found. It is shown as text and never opened.
        hide_buyer: Whether to omit each buyer's message and payload.
        overwrite: Whether to replace a file that is not an evidence page.

    Raises:
        InvalidArgumentError: The parent directory of `path` does not exist.
        OutputExistsError: `path` exists and must not be replaced.
    """
    inputs = [key.path for key in keys if key.path]
    with atomic_write(Path(path), inputs, overwrite=overwrite, is_previous_output=is_report) as temp_path:
        temp_path.write_bytes(render_report(sections, claimant, url, hide_buyer))


def is_report(path: Path) -> bool:
    """Return whether `path` is an evidence page of any version."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.read(HEADER_BYTE_COUNT)
    return header.startswith(b"<!doctype html>") and f"<title>{TITLE}</title>".encode() in header


def _describe_failure(failure: Failure) -> Section:
    # Error messages contain local paths and the names of other works, so only the kind of error is shown.
    is_incomplete = isinstance(failure.error, IncompleteSearchError)
    summary = "the search could not be completed" if is_incomplete else "the file could not be read"
    name = escape_control_characters(PurePath(failure.name).name)
    return {"name": name, "sha256": None, "summary": f"unknown, because {summary}", "failed": True, "matches": []}


def _encode_thumbnail(pixels: RGBImage) -> str:
    image = Image.fromarray(pixels)
    image.thumbnail((IMAGE_SIZE, IMAGE_SIZE))
    return encode_data_uri(np.asarray(image))


def _format_probability_in_words(log10_p: float) -> str:
    numeric_text = formatting.format_probability(log10_p)
    name = next((name for exponent, name in NUMBER_NAMES_BY_EXPONENT.items() if log10_p <= -exponent), None)
    return f"less than one in {name} ({numeric_text.removeprefix('less than ')})" if name else numeric_text
