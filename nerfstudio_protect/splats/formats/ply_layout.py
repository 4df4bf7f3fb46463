"""The mapping between the properties of a 3DGS vertex table and the fields of Splats, for all known variants."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from nerfstudio_protect.errors import UnreadableFileError
from nerfstudio_protect.splats.formats.ply_container import count_sh_coefficients, get_columns, get_sh_property_names
from nerfstudio_protect.splats.formats.quantization import decode_discs, quantize
from nerfstudio_protect.splats.scene import Splats, colors_to_sh_dc, opacities_to_gains, opacities_to_logits

if TYPE_CHECKING:
    from jaxtyping import Float, Shaped

_RGB = ["red", "green", "blue"]
_LINEAR_OPACITY = "opacity_linear"
"""The property that PlayCanvas's tools write instead of the logit if an opacity exceeds 1."""
_CLOUDCOMPARE_PREFIX = "scalar_"
_SAMPLE_ROWS = 4096
_MIN_DETECTION_ROWS = 64


@dataclass(frozen=True)
class VertexLayout:
    """The property names and the encoding of each Splats field."""

    names: dict[str, list[str]]
    """Property names by field. Isotropic Gaussians have one scale, and may have no rotation."""
    has_linear_scales: bool = False
    has_linear_opacity: bool = False
    has_float16_bits: bool = False
    """Whether `ushort` properties contain the bits of float16 values."""
    max_color: int | None = None
    """The value of full intensity, if `red`, `green` and `blue` replace `f_dc`."""

    def reinterpret_rows(self, rows: Shaped[np.ndarray, " n"]) -> Shaped[np.ndarray, " n"]:
        """Return a view of `rows` in which the properties that contain float16 bits have that dtype."""
        if not self.has_float16_bits:
            return rows
        float_names = {name for names in self.names.values() for name in names} - set(_RGB)
        return rows.view(
            [(name, code.replace("u2", "f2") if name in float_names else code) for name, code, *_ in rows.dtype.descr]
        )

    def decode_rows(self, rows: Shaped[np.ndarray, " n"], has_2dgs_flag: bool = False) -> Splats:
        """Decode the structured array `rows`. Fields that are stored as float32 are views of it."""
        rows = self.reinterpret_rows(rows)
        has_double_means = any(rows.dtype[name].itemsize == 8 for name in self.names["means"])
        means, sh_dc, sh_rest, opacities, scales, quats = (
            get_columns(rows, names, np.float64 if field == "means" and has_double_means else np.float32)
            for field, names in self.names.items()
        )
        log_scales = np.log(scales) if self.has_linear_scales else scales
        if log_scales.shape[1] != 2:
            log_scales = decode_discs(np.broadcast_to(log_scales, (len(rows), 3)), has_2dgs_flag)
        return Splats(
            means,
            log_scales,
            quats if quats.size else np.tile(np.array([1, 0, 0, 0], np.float32), (len(rows), 1)),
            opacities_to_logits(opacities[:, 0]) if self.has_linear_opacity else opacities[:, 0],
            colors_to_sh_dc(sh_dc / self.max_color) if self.max_color else sh_dc,
            sh_rest.reshape(len(rows), 3, sh_rest.shape[1] // 3).transpose(0, 2, 1),
            opacity_gains=opacities_to_gains(opacities[:, 0]) if self.has_linear_opacity else None,
        )

    def encode_field(self, splats: Splats, field: str) -> Float[np.ndarray, "n properties"]:
        """Return the stored values of `field`, in the order of its properties."""
        match field:
            case "sh_dc" if self.max_color:
                return splats.colors if self.max_color == 1 else quantize(splats.colors, self.max_color)
            case "opacity_logits" if self.has_linear_opacity:
                return splats.unclamped_opacities[:, None]
            case "log_scales" if self.has_linear_scales:
                return np.exp(splats.log_scales)
        return flatten_field(splats, field)

    def add_anisotropy(self) -> "VertexLayout":
        """Return this layout with three scales and a rotation, if it is isotropic."""
        if len(self.names["log_scales"]) > 1:
            return self
        standard_names = create_layout(3, 0).names
        log_scale_names = self.names["log_scales"] + standard_names["log_scales"][1:]
        quat_names = self.names["quats"] or standard_names["quats"]
        return replace(self, names=self.names | {"log_scales": log_scale_names, "quats": quat_names})


def flatten_field(splats: Splats, field: str) -> Float[np.ndarray, "n properties"]:
    """Return `field` with one column per property. `sh_rest` is channel-major."""
    values = getattr(splats, field)
    return (values.transpose(0, 2, 1) if field == "sh_rest" else values).reshape(len(values), -1)


def create_layout(axis_count: int, coefficient_count: int, has_linear_opacity: bool = False) -> VertexLayout:
    """Return the standard layout for `axis_count` scales and `coefficient_count` SH coefficients per channel."""
    names = {
        "means": ["x", "y", "z"],
        "sh_dc": ["f_dc_0", "f_dc_1", "f_dc_2"],
        "sh_rest": get_sh_property_names(coefficient_count),
        "opacity_logits": [_LINEAR_OPACITY if has_linear_opacity else "opacity"],
        "log_scales": [f"scale_{axis}" for axis in range(axis_count)],
        "quats": ["rot_0", "rot_1", "rot_2", "rot_3"],
    }
    return VertexLayout(names, has_linear_opacity=has_linear_opacity)


def find_layout(dtypes: dict[str, np.dtype], has_faces: bool = False) -> VertexLayout:
    """Derive the layout from a header.

    Args:
        dtypes: The dtype of each vertex property, by name.
        has_faces: Whether the file has faces, which only affects the error message.

    Returns:
        The layout. `detect_activations` completes it from the values.

    Raises:
        UnreadableFileError: The properties are not those of Gaussians.
    """
    stored_names = {name.removeprefix(_CLOUDCOMPARE_PREFIX): name for name in dtypes} | {name: name for name in dtypes}
    if any(name.startswith(("f_anchor_feat_", "f_offset_")) for name in stored_names):
        raise UnreadableFileError(
            "the file contains the anchors of a Scaffold-GS model, which become Gaussians only through its MLPs; "
            "export the decoded Gaussians from the training code as a standard 3DGS PLY"
        )
    if "scale" in stored_names:
        stored_names.setdefault("scale_0", stored_names["scale"])
    is_isotropic = "scale_0" in stored_names and not {"scale_1", "scale_2"} & set(stored_names)
    axis_count = 1 if is_isotropic else 3 if "scale_2" in stored_names else 2
    layout = create_layout(axis_count, count_sh_coefficients(stored_names), _LINEAR_OPACITY in stored_names)
    names, max_color = dict(layout.names), None
    if is_isotropic and "rot_0" not in stored_names:
        names["quats"] = []
    if "f_dc_0" not in stored_names and "red" in dtypes:
        names["sh_dc"] = _RGB
        max_color = 1 if dtypes["red"].kind == "f" else 65535 if dtypes["red"].itemsize == 2 else 255
    required_names = [name for field_names in names.values() for name in field_names]
    if missing_names := [name for name in required_names if name not in stored_names]:
        content_description = f"the file is a {'mesh' if has_faces else 'point cloud'}, not a Gaussian splat: "
        prefix = content_description if {"rot_0", "scale_0"} <= set(missing_names) else ""
        raise UnreadableFileError(f"{prefix}the vertices lack {', '.join(missing_names)}")
    integer_names = [name for name in required_names if dtypes[stored_names[name]].kind != "f" and name not in _RGB]
    for name in integer_names:
        if dtypes[stored_names[name]].str[1:] != "u2":
            raise UnreadableFileError(f"the property {name} is an integer, expected a float or a double")
    names = {field: [stored_names[name] for name in field_names] for field, field_names in names.items()}
    return replace(layout, names=names, max_color=max_color, has_float16_bits=bool(integer_names))


def detect_activations(layout: VertexLayout, rows: Shaped[np.ndarray, " n"]) -> VertexLayout:
    """Detect scales and opacities that were stored after their activation functions, which no header declares.

    Args:
        layout: The result of `find_layout`.
        rows: The vertices, of which a sample is examined.

    Returns:
        `layout` with the encodings that the values imply.

    Raises:
        UnreadableFileError: `ushort` properties do not contain float16 values.
    """
    sample = layout.reinterpret_rows(rows[:: 1 + len(rows) // _SAMPLE_ROWS])
    means, scales, opacities = (
        get_columns(sample, layout.names[field], np.float64) for field in ("means", "log_scales", "opacity_logits")
    )
    # Fixed-point integers cover the NaN patterns of float16, and its whole exponent range.
    if layout.has_float16_bits and not all(np.mean(np.abs(values) < 100) > 0.9 for values in (scales, opacities)):
        raise UnreadableFileError(
            "the ushort properties are not float16 values: over 10% of the scales or opacities exceed 100; "
            "export the scene with float properties"
        )
    is_finite = np.isfinite(np.hstack([means, scales, opacities])).all(axis=1)
    means, scales, opacities = means[is_finite], scales[is_finite], opacities[is_finite]
    if len(scales) < _MIN_DETECTION_ROWS or scales.min() < 0 or scales.max() == 0:
        return layout
    has_linear_opacity = bool(opacities.min() >= 0 and 0 < opacities.max() <= 1)
    # Positive logarithms occur in scenes with small units, but are then neither close to zero nor strongly skewed.
    median_scale = np.median(scales)
    exceeds_extent = np.exp(median_scale) > np.ptp(means, axis=0).max() / 4
    has_linear_scales = median_scale < 0.5 and (exceeds_extent or scales.std() > 0.7 * median_scale)
    if not has_linear_scales and not (has_linear_opacity and np.ptp(opacities) > 0.5):
        return layout
    return replace(layout, has_linear_scales=True, has_linear_opacity=layout.has_linear_opacity or has_linear_opacity)
