"""The stored data that a reader attaches to a scene, from which a writer copies all unchanged values."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from nerfstudio_protect.splats.chunks import iter_chunks
from nerfstudio_protect.splats.formats.limits import check_decoded_size
from nerfstudio_protect.splats.formats.registry import SplatFormat
from nerfstudio_protect.splats.scene import FIELDS, Splats, concatenate_splats
from nerfstudio_protect.splats.similarity import Similarity

if TYPE_CHECKING:
    from jaxtyping import Bool, Float


@dataclass(frozen=True, eq=False)
class SourceData:
    """Base class of `Splats.source`. Each writable format subclasses it with its stored bytes."""

    original: Splats

    def get_formats(self) -> tuple[SplatFormat, ...]:
        """Return the output formats that keep the stored encoding, starting with the one that was read."""
        raise NotImplementedError

    def list_other_content(self) -> list[str]:
        """Describe the content besides Gaussians that a conversion to another format omits."""
        return []

    def get_unconvertible_reason(self) -> str | None:
        """Describe the feature that would render differently after a format conversion, or return None."""
        return None

    def create_splats(self) -> Splats:
        """Return `original` with this source. Its arrays become read-only, because changes are detected against it."""
        for field in FIELDS:
            getattr(self.original, field).flags.writeable = False
        return replace(self.original, source=self)

    def find_changed_rows(self, splats: Splats, field: str) -> Bool[np.ndarray, " n"]:
        """Return True for each row in which `field` of `splats` differs from `original`."""
        new_values, old_values = getattr(splats, field), getattr(self.original, field)
        is_changed = np.zeros(len(new_values), bool)
        if new_values is not old_values:
            for rows in iter_chunks(len(new_values)):
                is_changed[rows] = find_differences(new_values[rows], old_values[rows]).any(
                    axis=tuple(range(1, new_values.ndim))
                )
        return is_changed


@dataclass(frozen=True, eq=False)
class ScenePart:
    """Gaussians that are stored together, such as a chunk or a glTF primitive."""

    splats: Splats
    transform: Similarity | None = None
    """From the frame of `splats` to that of the scene. None is the identity."""


@dataclass(frozen=True, eq=False)
class CompositeSourceData(SourceData):
    """The source of a scene that is the concatenation of transformed parts."""

    parts: Sequence[ScenePart]

    def split_splats(self, splats: Splats) -> list[Splats]:
        """Return the `splats` of each part, with the changes that distinguish `splats` from `original`."""
        changed_masks = {field: self.find_changed_rows(splats, field) for field in FIELDS}
        updated_parts, start = [], 0
        for part in self.parts:
            rows, arrays = slice(start, start + len(part.splats)), {}
            start = rows.stop
            for field, is_changed in changed_masks.items():
                if not is_changed[rows].any():
                    continue
                old_values = getattr(part.splats, field)
                # The part may have fewer axes or SH coefficients than the scene.
                new_values = getattr(splats, field)[rows, *map(slice, old_values.shape[1:])]
                if part.transform:
                    new_values = part.transform.invert().transform_field(field, new_values)
                arrays[field] = np.where(
                    is_changed[rows].reshape(-1, *[1] * (old_values.ndim - 1)), new_values, old_values
                )
            updated_parts.append(replace(part.splats, **arrays))
        return updated_parts


def collect_parts(parts: Iterable[ScenePart]) -> list[ScenePart]:
    """Consume `parts`, and raise UnreadableFileError as soon as their concatenation would exceed a limit."""
    collected_parts: list[ScenePart] = []
    row_count = coefficient_count = 0
    for part in parts:
        collected_parts.append(part)
        row_count += len(part.splats)
        coefficient_count = max(coefficient_count, part.splats.sh_rest.shape[1])
        check_decoded_size(row_count, coefficient_count)
    check_decoded_size(row_count, coefficient_count)
    return collected_parts


def merge_parts(parts: Sequence[ScenePart]) -> Splats:
    """Return the concatenation of `parts` in the frame of the scene, without `source`."""
    scenes = [part.transform.transform_splats(part.splats) if part.transform else part.splats for part in parts]
    return concatenate_splats(scenes) if len(scenes) > 1 else replace(scenes[0], source=None)


def set_lod_level(splats: Splats, level: int) -> Splats:
    """Return `splats` with `level` as the level of detail of every row."""
    return replace(splats, lod_levels=np.full(len(splats), min(level, 255), np.uint8))


def get_source_data[S: SourceData](splats: Splats, source_type: type[S]) -> S | None:
    """Return `splats.source` if it is a `source_type` with the same array shapes and flags, and otherwise None."""
    source = splats.source
    if not isinstance(source, source_type):
        return None
    original = source.original
    has_same_shapes = all(getattr(splats, field).shape == getattr(original, field).shape for field in FIELDS)
    has_same_gains = splats.opacity_gains is original.opacity_gains
    return source if has_same_shapes and has_same_gains and splats.antialiased == original.antialiased else None


def find_differences(
    new_values: Float[np.ndarray, "*shape"], old_values: Float[np.ndarray, "*shape"]
) -> Bool[np.ndarray, "*shape"]:
    """Return True where `new_values` and `old_values` differ. Two NaNs are equal."""
    return (new_values != old_values) & ~(np.isnan(new_values) & np.isnan(old_values))
