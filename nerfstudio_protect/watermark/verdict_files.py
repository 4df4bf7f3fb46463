"""The files that are derived from the verdict of one scene: its mask, its highlighted copy and its decoded image.

Their formats have no field that identifies the writer, and a highlighted scene can look like a gray original. The
digest of each one is therefore recorded in the user's cache directory, and only a recorded file counts as an earlier
output.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import platformdirs

from nerfstudio_protect.splats.formats import check_writable, write_splats
from nerfstudio_protect.utils.atomic_write import atomic_write
from nerfstudio_protect.watermark.highlight import highlight_matches
from nerfstudio_protect.watermark.ledger import compute_sha256
from nerfstudio_protect.watermark.suspect_verifier import SuspectVerifier
from nerfstudio_protect.watermark.suspects import SceneSuspect
from nerfstudio_protect.watermark.verdicts import Verdict

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class VerdictFiles:
    """The paths of `--mask`, `--highlight` and `--image-out`."""

    mask: Path | None = None
    highlight: Path | None = None
    image: Path | None = None
    overwrite: bool = False
    """Whether to replace a file that is not an earlier output of the same kind."""

    @property
    def paths(self) -> list[Path]:
        """The output paths that are not None."""
        return [path for path in (self.mask, self.highlight, self.image) if path]

    def validate_paths(self, verifier: SuspectVerifier, sources: Sequence[Path]) -> None:
        """Raise a ProtectError if a path cannot be written when `verifier` searches `sources`."""
        if self.highlight:
            check_writable(self.highlight)
        for kind, path in (("mask", self.mask), ("highlight", self.highlight), ("image", self.image)):
            if path:
                verifier.validate_output(path, sources, self.overwrite, partial(_is_recorded, kind))

    def write_outputs(self, verdict: Verdict) -> None:
        """Write each file atomically. The suspect of `verdict` must be a scene."""
        assert isinstance(verdict.suspect, SceneSuspect)
        matches = [attribution.match for attribution in verdict.attributions]
        if self.mask:
            self._write_file("mask", self.mask, partial(_save_array, verdict.mask))
        if self.highlight:
            highlighted_splats = highlight_matches(verdict.suspect.splats, matches)
            self._write_file("highlight", self.highlight, partial(write_splats, highlighted_splats))
        if self.image:
            from PIL import Image

            if images := [match.image for match in matches if match.image is not None]:
                self._write_file("image", self.image, partial(Image.fromarray(images[0]).save, format="PNG"))
            else:
                logger.warning("No mark encodes an image, so %s was not written.", self.image)

    def _write_file(self, kind: str, path: Path, write_content: Callable[[Path], None]) -> None:
        with atomic_write(path, overwrite=self.overwrite, is_previous_output=partial(_is_recorded, kind)) as temp_path:
            write_content(temp_path)
            with suppress(OSError):  # Without a writable cache directory, the next run needs --overwrite.
                record_path = _get_record_path(kind, temp_path)
                record_path.parent.mkdir(parents=True, exist_ok=True)
                record_path.touch()


def _save_array(array: np.ndarray, path: Path) -> None:
    with path.open("wb") as file:  # Given a path, np.save would append ".npy" to it.
        np.save(file, array)


def _is_recorded(kind: str, path: Path) -> bool:
    return _get_record_path(kind, path).exists()


def _get_record_path(kind: str, path: Path) -> Path:
    return platformdirs.user_cache_path("nerfstudio-protect") / "outputs" / f"{kind}-{compute_sha256([path])}"
