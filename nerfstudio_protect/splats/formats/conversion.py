"""Checks for data loss in a format conversion, and validation of a written copy against its source scene."""

from pathlib import Path

import numpy as np

from nerfstudio_protect.errors import EmbeddingError
from nerfstudio_protect.splats.formats import registry
from nerfstudio_protect.splats.formats.quantization import MAX_DISTORTED_FRACTION, normalize_quats
from nerfstudio_protect.splats.formats.registry import SplatFormat
from nerfstudio_protect.splats.formats.source_data import SourceData, get_source_data
from nerfstudio_protect.splats.morton import compute_morton_order
from nerfstudio_protect.splats.scene import Splats

OPACITY_TOLERANCE = 0.02
COLOR_TOLERANCE = 0.03
SCALE_TOLERANCE = 0.5
"""Relative to the longest axis of the Gaussian."""
ROTATION_TOLERANCE_DEGREES = 15
SH_RMS_TOLERANCE = 0.02
"""Added to the RMS of the coefficients themselves, which the error of a vector-quantized palette can approach."""
MAX_COMPARED_ROWS = 1 << 14


def select_format(splats: Splats, output: str | Path) -> SplatFormat:
    """Return the format in which `splats` is written to `output`, or raise InvalidArgumentError if there is none."""
    source = get_source_data(splats, SourceData)
    source_formats = source.get_formats() if source else ()
    splat_format = registry.get_writable_format(Path(output), registry.STREAMED_SOG in source_formats)
    # A source lists more than one format if several suffixes keep its encoding.
    return source_formats[0] if splat_format is registry.PLY and splat_format in source_formats else splat_format


def check_conversion(splats: Splats, output: str | Path) -> list[str]:
    """Check that the format of `output` can store `splats`, before anything is written.

    Args:
        splats: The scene, as it was read.
        output: The output path.

    Returns:
        One warning message for each part of the scene that the format omits.

    Raises:
        InvalidArgumentError: `output` does not select a writable format.
        EmbeddingError: The copy would render differently from the scene.
    """
    splat_format = select_format(splats, output)
    if _is_rewritten(splats, splat_format):
        return []
    source = splats.source if isinstance(splats.source, SourceData) else None
    if source and (reason := source.get_unconvertible_reason()):
        raise EmbeddingError(f"cannot write {output}: {splat_format.name} cannot store {reason}; write a .glb")
    if splats.sh_degree > splat_format.max_sh_degree > 0:
        raise EmbeddingError(
            f"cannot write {output}: {splat_format.name} stores SH up to degree {splat_format.max_sh_degree}, "
            f"got degree {splats.sh_degree}; write a .ply, .spz or .sog"
        )
    if splats.opacity_gains is not None:
        max_opacity = np.nanmax(splats.unclamped_opacities[splats.get_finest_mask()], initial=0)
        if max_opacity > splat_format.max_opacity + OPACITY_TOLERANCE:
            raise EmbeddingError(
                f"cannot write {output}: {splat_format.name} stores opacities up to {splat_format.max_opacity:g}, "
                f"got {max_opacity:.3g}; write a .ply"
            )
    omissions = {
        f"the view-dependent colors of SH degree {splats.sh_degree}": splats.sh_degree > splat_format.max_sh_degree,
        "the antialiasing flag": splats.antialiased and not splat_format.stores_antialiasing,
        "the 2DGS flag, so discs get a thin third axis": splats.is_2dgs and not splat_format.stores_2dgs,
        "levels of detail, so only the finest is written": not splats.get_finest_mask().all(),
    }
    descriptions = [description for description, is_omitted in omissions.items() if is_omitted]
    descriptions += source.list_other_content() if source else []
    return [f"{splat_format.name} cannot store {description}" for description in descriptions]


def arranged_for(splats: Splats, output: str | Path) -> Splats:
    """Select and order the rows of `splats` for the format of `output`.

    Args:
        splats: The scene, as it was read.
        output: The output path.

    Returns:
        `splats` itself, unless it is being converted. Then only the finest level of detail remains, and for
        compressed PLY, whose precision depends on neighbors sharing a chunk, the rows are in Morton order.

    Raises:
        InvalidArgumentError: `output` does not select a writable format.
    """
    splat_format = select_format(splats, output)
    splats = select_storable_levels(splats, splat_format)
    if splat_format is registry.COMPRESSED_PLY and not _is_rewritten(splats, splat_format):
        return splats.take(compute_morton_order(splats.means))
    return splats


def select_storable_levels(splats: Splats, splat_format: SplatFormat) -> Splats:
    """Return `splats` if `splat_format` keeps its levels of detail, and otherwise its finest level."""
    return splats if _is_rewritten(splats, splat_format) else splats.select_finest_level()


def check_copy(expected: Splats, copy: Splats, output: str | Path) -> None:
    """Check that a copy that was read back matches `expected` within the tolerances.

    Args:
        expected: The scene that was passed to `write_splats`.
        copy: The result of `read_splats` on the written file.
        output: Path of the copy, which selects what its format is expected to store.

    Raises:
        EmbeddingError: The row count, a flag or the SH degree differs, or the pose, size, opacity or color does.
    """
    splat_format = select_format(expected, output)
    is_rewritten = _is_rewritten(expected, splat_format)
    expected = select_storable_levels(expected, splat_format)
    properties = {
        "the number of Gaussians": (len(expected), len(copy)),
        "the SH degree": (expected.sh_degree if splat_format.max_sh_degree else 0, copy.sh_degree),
    }
    if splat_format.stores_antialiasing or is_rewritten:
        properties["the antialiasing flag"] = expected.antialiased, copy.antialiased
    if splat_format.stores_2dgs:
        properties["the 2DGS flag"] = expected.is_2dgs, copy.is_2dgs
    for description, (expected_value, actual_value) in properties.items():
        if actual_value != expected_value:
            raise EmbeddingError(f"cannot write {output}: {description} would be {actual_value}, not {expected_value}")
    rows = np.arange(0, len(copy), 1 + len(copy) // MAX_COMPARED_ROWS)
    rows = rows[expected.take(rows).get_finite_mask()]
    with np.errstate(all="ignore"):
        matches = _compare_rows(expected.take(rows), copy.take(rows))
    for description, is_match in matches.items():
        if np.count_nonzero(~is_match) > MAX_DISTORTED_FRACTION * len(is_match):
            raise EmbeddingError(
                f"cannot write {output}: {splat_format.name} would change the {description} of "
                f"{1 - is_match.mean():.0%} of the Gaussians; write a .ply"
            )


def _compare_rows(expected: Splats, actual: Splats) -> dict[str, np.ndarray]:
    """Return a mask of the rows that are within tolerance, for each visible property."""
    scales, actual_scales = np.exp(expected.log_scales_3d), np.exp(actual.log_scales_3d)
    max_scales = scales.max(axis=1)
    cosines = np.abs(np.einsum("ij,ij->i", normalize_quats(expected.quats), normalize_quats(actual.quats)))
    sh = np.nan_to_num(expected.sh_rest[:, : actual.sh_rest.shape[1]])
    sh_errors, sh_norms = (np.sqrt(np.square(x).sum(axis=(1, 2))) for x in (np.nan_to_num(actual.sh_rest) - sh, sh))
    sh_tolerances = np.maximum(sh_norms, sh_norms.sum() / max(len(sh), 1)) + SH_RMS_TOLERANCE * sh[:1].size ** 0.5
    return {
        "position": np.linalg.norm(actual.means - expected.means, axis=1) <= max_scales,
        "rotation": cosines >= np.cos(np.radians(ROTATION_TOLERANCE_DEGREES / 2)),
        "size": np.abs(actual_scales - scales).max(axis=1) <= SCALE_TOLERANCE * max_scales,
        "opacity": np.abs(actual.unclamped_opacities - expected.unclamped_opacities) <= OPACITY_TOLERANCE,
        "color": np.abs(actual.colors.clip(0, 1) - expected.colors.clip(0, 1)).max(axis=1) <= COLOR_TOLERANCE,
        "view-dependent color": sh_errors <= sh_tolerances,
    }


def _is_rewritten(splats: Splats, splat_format: SplatFormat) -> bool:
    """Return whether the writer of `splat_format` starts from the stored data that `splats` was read from."""
    source = get_source_data(splats, SourceData)
    return source is not None and splat_format in source.get_formats()
