"""Works: the unmarked originals that copies were made from, identified by their SHA-256 digest."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from nerfstudio_protect.errors import UnreadableFileError
from nerfstudio_protect.splats.formats import read_splats, splat_files, stored_files
from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.watermark.ledger import compute_original_sha256

if TYPE_CHECKING:
    from nerfstudio_protect.splats.render import Camera
    from nerfstudio_protect.watermark.radiance.detection import Original


@dataclass(frozen=True)
class Work:
    """An original, and the local paths at which it may be stored."""

    sha256: str
    name: str
    """The base name of the file, which can be shown to a third party. It is never opened."""
    paths: tuple[Path, ...] = ()
    """In order of preference. Empty for the work of a claim, unless the user supplies the original."""
    cameras: Sequence[Camera] = ()
    """The user's cameras in the original's frame, which are added to its registration index."""

    def find_path(self) -> Path | None:
        """Return the first of `paths` that exists, without checking its digest."""
        return next((path for path in self.paths if os.path.exists(path)), None)

    def format_location(self) -> str:
        """Return the current path of the original, or else its recorded path, or else its name."""
        return str(self.find_path() or next(iter(self.paths), self.name))

    def read_original(self) -> Splats:
        """Read the original from the first of `paths` that has the digest `sha256`.

        Raises:
            UnreadableFileError: No path exists, or each one is unreadable or modified.
        """
        for path in self.paths:
            with suppress(OSError, UnreadableFileError):
                if compute_original_sha256(stored_files(path)) == self.sha256:
                    return read_splats(path)
        raise UnreadableFileError(self.format_unavailable_error())

    def format_unavailable_error(self) -> str:
        """Return the error message for an original that is missing or modified."""
        state = "has been modified or is unreadable" if self.find_path() else "is missing"
        return f"the original {self.format_location()} (SHA-256 {self.sha256[:12]}) {state}; pass it with --original"

    def to_original(self) -> Original:
        """Return the lazily loaded form that registration takes."""
        from nerfstudio_protect.watermark.radiance.detection import Original

        return Original(self.sha256, self.read_original, self.cameras)


def hash_originals(paths: Iterable[str | Path]) -> dict[str, Path]:
    """Hash the originals that the user supplies.

    Args:
        paths: Splat files, or directories that are searched for them.

    Returns:
        The absolute path of each scene by its SHA-256 digest.

    Raises:
        UnreadableFileError: A path does not exist, or is a directory without a scene.
    """
    originals: dict[str, Path] = {}
    for path in map(Path, paths):
        if not path.exists() or not (scene_paths := splat_files(path)):
            raise UnreadableFileError(f"cannot read the original {path}: expected a scene or a directory of scenes")
        originals |= {compute_original_sha256(stored_files(scene)): scene.absolute() for scene in scene_paths}
    return originals
