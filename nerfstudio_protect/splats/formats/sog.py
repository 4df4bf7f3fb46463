"""PlayCanvas's SOG: lossless textures with one pixel per Gaussian, described by a meta.json."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from nerfstudio_protect.errors import UnreadableFileError
from nerfstudio_protect.splats.formats import limits, quantization, registry
from nerfstudio_protect.splats.formats.archive import write_zip
from nerfstudio_protect.splats.formats.codebook import fit_scalar_codebook, fit_vector_palette
from nerfstudio_protect.splats.formats.sog_container import (
    META_NAME,
    TEXTURE_STEMS,
    SogTexture,
    encode_texture,
    get_texture_name,
    read_meta,
)
from nerfstudio_protect.splats.formats.source_data import SourceData, get_source_data
from nerfstudio_protect.splats.formats.stored_file import StoredFile
from nerfstudio_protect.splats.scene import SH_COEFFICIENT_COUNTS, Splats, opacities_to_gains, opacities_to_logits

if TYPE_CHECKING:
    from jaxtyping import Float, Integer, UInt8

_PALETTE_COLUMNS = 64
_ROTATION_TAG_OFFSET = 252
"""The alpha of a version 2 rotation is this plus the index of its largest component."""
_UNIT_OPACITY_CODE = 204
"""In version 3, the opacity is (code / _UNIT_OPACITY_CODE) ** 2."""

MetaSection = tuple[dict[str, Any], list[bytes]]
"""One object of meta.json, and the contents of the textures that it names."""


@dataclass(frozen=True, eq=False)
class SogSourceData(SourceData):
    meta: dict[str, Any]
    sections: dict[str, MetaSection]
    """The sections that the writer can copy if their values are unchanged."""
    texture_size: tuple[int, int]
    opacity_codes: UInt8[np.ndarray, " n"]
    blind_textures: list[bytes]
    """Application data of version 3."""

    def get_formats(self) -> tuple[registry.SplatFormat, ...]:
        return (registry.SOG,)


def list_files(file: StoredFile) -> list[StoredFile]:
    """Return the textures that the meta.json `file` names, or raise UnreadableFileError if one is missing."""
    meta = read_meta(file)
    sections = [meta[name] for name in TEXTURE_STEMS if name in meta] + meta.get("blind", [])
    return [file.get_sibling(name) for section in sections for name in section["files"]]


def read_scene(file: StoredFile) -> Splats:
    """Decode the scene of the meta.json `file`, or raise UnreadableFileError if it is invalid."""
    meta = read_meta(file)
    version = meta.get("version", 1)
    if version not in (1, 2, 3):
        raise UnreadableFileError(f"SOG version {version!r} is not supported, expected 1 to 3")
    try:
        return _decode_scene(file, meta, version)
    except KeyError as error:
        raise UnreadableFileError(f"{META_NAME} lacks {error}") from error


def _load_textures(file: StoredFile, meta: dict[str, Any], row_count: int) -> dict[str, list[SogTexture]]:
    textures = {
        section: [SogTexture(file.get_sibling(name), row_count) for name in meta[section]["files"]]
        for section in TEXTURE_STEMS
        if section != "shN"
    }
    coefficient_count = 0
    if "shN" in meta:
        palette_file, labels_file = map(file.get_sibling, meta["shN"]["files"])
        palette = SogTexture(palette_file, 1, limits.MAX_PALETTE_ENTRIES * SH_COEFFICIENT_COUNTS[-1])
        textures["shN"] = [palette, SogTexture(labels_file, row_count)]
        if palette.size[0] / _PALETTE_COLUMNS not in SH_COEFFICIENT_COUNTS:
            raise UnreadableFileError(f"the SH palette is {palette.size[0]} pixels wide, which matches no SH degree")
        coefficient_count = palette.size[0] // _PALETTE_COLUMNS
    limits.check_decoded_size(row_count, coefficient_count)
    return textures


def _decode_scene(file: StoredFile, meta: dict[str, Any], version: int) -> Splats:
    row_count = meta["means"]["shape"][0] if version == 1 else meta["count"]
    if not isinstance(row_count, int):
        raise UnreadableFileError(f"the count in {META_NAME} must be an integer, got {row_count!r}")
    limits.check_row_count(row_count)
    textures = _load_textures(file, meta, row_count)
    limits.check_size("the blind data of a Gaussian", 4 * len(meta.get("blind", [])), limits.MAX_EXTRA_BYTES_PER_ROW)
    blind_textures = [
        SogTexture(file.get_sibling(entry["files"][0]), row_count).data for entry in meta.get("blind", [])
    ]
    sections = {name: (meta[name], [texture.data for texture in textures[name]]) for name in textures}

    scale_codes, color_codes, quat_codes = (
        textures[name][0].decode_pixels()[:row_count] for name in ("scales", "sh0", "quats")
    )
    opacity_gains = None
    if version == 1:
        log_scales = _dequantize_codes(scale_codes[:, :3], meta["scales"], 255).astype(np.float32)
        sh_dc, logits = np.hsplit(_dequantize_codes(color_codes, meta["sh0"], 255).astype(np.float32), [3])
        sections = _upgrade_version_1(sections, textures)
    else:
        log_scales = _parse_codebook(meta["scales"])[scale_codes[:, :3]]
        sh_dc = _parse_codebook(meta["sh0"])[color_codes[:, :3]]
        opacity_table = (np.arange(256) / _UNIT_OPACITY_CODE) ** 2 if version == 3 else np.arange(256) / 255
        logits = opacities_to_logits(opacity_table)[color_codes[:, 3:]]
        opacity_gains = opacities_to_gains(opacity_table[color_codes[:, 3]]) if version == 3 else None
    low_bytes, high_bytes = (texture.decode_pixels()[:row_count, :3] for texture in textures["means"])
    if "shN" in textures:
        sh_rest = _decode_sh(sections["shN"][0], textures["shN"], row_count)
    else:
        sh_rest = np.empty((row_count, 0, 3), np.float32)
    splats = Splats(
        _decode_means(high_bytes.astype(np.uint16) << 8 | low_bytes, meta["means"]),
        quantization.decode_discs(log_scales, meta.get("model") == "2dgs"),
        _decode_quats(quat_codes, version),
        logits[:, 0],
        sh_dc,
        sh_rest,
        antialiased=meta.get("model") == "antialiased" or meta.get("antialias") is True,
        opacity_gains=opacity_gains,
    )
    texture_size = textures["means"][0].size
    return SogSourceData(splats, meta, sections, texture_size, color_codes[:, 3], blind_textures).create_splats()


def _upgrade_version_1(
    sections: dict[str, MetaSection], textures: dict[str, list[SogTexture]]
) -> dict[str, MetaSection]:
    """Return the version 2 form of the sections whose textures have the same meaning in both versions."""
    means, means_data = sections["means"]
    upgraded_sections: dict[str, MetaSection] = {
        "means": ({"mins": means["mins"], "maxs": means["maxs"]}, means_data),
        "quats": ({}, sections["quats"][1]),
    }
    if "shN" in sections:
        sh, sh_data = sections["shN"]
        width, height = textures["shN"][0].size
        degree = SH_COEFFICIENT_COUNTS.index(width // _PALETTE_COLUMNS)
        codebook = np.linspace(float(sh["mins"]), float(sh["maxs"]), 256).tolist()
        upgraded_sections["shN"] = (
            {"count": _PALETTE_COLUMNS * height, "bands": degree, "codebook": codebook},
            sh_data,
        )
    return upgraded_sections


def _dequantize_codes(
    codes: Integer[np.ndarray, "n k"], section: dict[str, Any], max_code: int
) -> Float[np.ndarray, "n k"]:
    low, high = np.array([section["mins"], section["maxs"]], np.float64).reshape(2, codes.shape[1])
    if not np.isfinite([low, high]).all():
        raise UnreadableFileError(f"the mins and maxs in {META_NAME} must be finite, got {low} and {high}")
    return low + (high - low) / max_code * codes


def _parse_codebook(section: dict[str, Any]) -> Float[np.ndarray, " 256"]:
    entries = section["codebook"]
    if not isinstance(entries, list) or not 0 < len(entries) <= 256:
        raise UnreadableFileError(f"a codebook in {META_NAME} is not a list of 1 to 256 numbers")
    codebook = np.full(256, np.nan, np.float32)
    codebook[: len(entries)] = entries
    # JSON cannot represent infinity, so writers store null for a first entry of minus infinity.
    if entries[0] is None:
        codebook[0] = -np.inf
    return codebook


def _decode_means(codes: Integer[np.ndarray, "n 3"], section: dict[str, Any]) -> Float[np.ndarray, "n 3"]:
    def decode_codes(codes: Integer[np.ndarray, "n 3"]) -> Float[np.ndarray, "n 3"]:
        logarithms = _dequantize_codes(codes, section, 65535)
        return np.sign(logarithms) * np.expm1(np.abs(logarithms))

    dtype = quantization.select_position_dtype(*decode_codes(np.array([[0] * 3, [65535] * 3])))
    if len(codes) < 1 << 16:
        return decode_codes(codes).astype(dtype)
    return decode_codes(np.arange(1 << 16)[:, None].repeat(3, axis=1)).astype(dtype)[codes, np.arange(3)]


def _decode_quats(pixels: UInt8[np.ndarray, "n 4"], version: int) -> Float[np.ndarray, "n 4"]:
    if version == 3:
        # An exponential map: the direction of the vector is the axis, and length 1 is a rotation by pi.
        vectors = (pixels[:, :3].astype(np.float32) - 128) / 127
        revolutions = np.linalg.norm(vectors, axis=1, keepdims=True) / 2
        return np.hstack([np.cos(np.pi * revolutions), np.pi / 2 * np.sinc(revolutions) * vectors])
    quats = quantization.decode_smallest_three(pixels[:, 3] % 4, pixels[:, :3].astype(np.float32) * (2 / 255) - 1)
    quats[pixels[:, 3] < _ROTATION_TAG_OFFSET] = (1, 0, 0, 0)
    return quats


def _decode_sh(section: dict[str, Any], textures: list[SogTexture], row_count: int) -> Float[np.ndarray, "n k 3"]:
    palette, labels = textures
    coefficient_count = palette.size[0] // _PALETTE_COLUMNS
    entries = _parse_codebook(section)[palette.decode_pixels()[:, :3]].reshape(-1, coefficient_count, 3)
    indices = labels.decode_pixels().view("<u4")[:row_count, 0] & (0xFFFFFF if len(entries) > 1 << 16 else 0xFFFF)
    if indices.max() >= len(entries):
        raise UnreadableFileError(f"SH label {indices.max():,} is outside the palette of {len(entries):,} entries")
    return entries[indices]


def write_scene(splats: Splats, file: BinaryIO) -> None:
    """Encode `splats` to `file` as a zip archive, or raise EmbeddingError if 16-bit positions are too coarse."""
    write_zip(encode_files(splats), file)


def encode_files(splats: Splats) -> dict[str, bytes]:
    """Return the textures and the meta.json of `splats` by file name."""
    source = get_source_data(splats, SogSourceData)
    encoder = _SectionEncoder(splats, source)
    sections = dict(source.sections) if source else {}
    if source and not np.array_equal(encoder.opacity_codes, source.opacity_codes):
        sections.pop("sh0", None)
    for name, field, encode_section in (
        ("means", "means", encoder.encode_means),
        ("scales", "log_scales", encoder.encode_scales),
        ("quats", "quats", encoder.encode_quats),
        ("sh0", "sh_dc", encoder.encode_colors),
        ("shN", "sh_rest", encoder.encode_sh),
    ):
        is_unchanged = source and name in sections and not source.find_changed_rows(splats, field).any()
        if not is_unchanged and getattr(splats, field).size:
            sections[name] = encode_section()

    meta = (source.meta if source else {}) | {"version": encoder.version, "count": len(splats)}
    if splats.is_2dgs or (splats.antialiased and not source):
        meta["model"] = "2dgs" if splats.is_2dgs else "antialiased"
    if encoder.version == 3:
        meta.pop("opacity", None)
        if (max_code := int(encoder.opacity_codes.max())) > _UNIT_OPACITY_CODE:
            meta["opacity"] = {"max": (max_code / _UNIT_OPACITY_CODE) ** 2}
    files: dict[str, bytes] = {}

    def add_textures(section: dict[str, Any], stems: list[str], textures: list[bytes]) -> dict[str, Any]:
        named_textures = {get_texture_name(stem, data): data for stem, data in zip(stems, textures, strict=True)}
        files.update(named_textures)
        return section | {"files": list(named_textures)}

    for name, (section, textures) in sections.items():
        meta[name] = add_textures(section, TEXTURE_STEMS[name], textures)
    if source and source.blind_textures:
        entries = enumerate(zip(source.meta["blind"], source.blind_textures, strict=True))
        meta["blind"] = [add_textures(entry, [f"blind_{index}"], [data]) for index, (entry, data) in entries]
    return files | {META_NAME: json.dumps(meta, separators=(",", ":")).encode()}


class _SectionEncoder:
    """Encodes sections in the version and texture size of the source, or else in the lowest sufficient version."""

    def __init__(self, splats: Splats, source: SogSourceData | None) -> None:
        self.splats = quantization.sanitize_splats(splats)
        if source:
            self.version, self.size = max(source.meta.get("version", 1), 2), source.texture_size
        else:
            self.version = 3 if splats.sh_degree > 3 or splats.has_opacity_above_one else 2
            width = 4 * math.ceil(math.sqrt(len(splats)) / 4)
            self.size = width, 4 * math.ceil(len(splats) / width / 4)
        opacities = self.splats.unclamped_opacities
        fractions = np.sqrt(opacities) * (_UNIT_OPACITY_CODE / 255) if self.version == 3 else opacities
        self.opacity_codes = quantization.quantize_to_bytes(fractions)

    def encode_means(self) -> MetaSection:
        logarithms = np.copysign(np.log1p(np.abs(self.splats.means), dtype=np.float64), self.splats.means)
        low, high = logarithms.min(axis=0), logarithms.max(axis=0)
        section = {"mins": low.tolist(), "maxs": high.tolist()}
        codes = quantization.quantize((logarithms - low) / (high - low), 65535)
        quantization.check_positions(self.splats, _decode_means(codes, section), registry.SOG.name)
        return section, [encode_texture(codes & 255, self.size), encode_texture(codes >> 8, self.size)]

    def encode_scales(self) -> MetaSection:
        codebook, labels = fit_scalar_codebook(self.splats.log_scales)
        return {"codebook": codebook.tolist()}, [encode_texture(labels, self.size)]

    def encode_quats(self) -> MetaSection:
        unit_quats = quantization.normalize_quats(self.splats.quats)
        if self.version == 3:
            w, xyz = unit_quats[:, :1], unit_quats[:, 1:]
            revolutions = np.arctan2(np.linalg.norm(xyz, axis=1, keepdims=True), np.abs(w)) / np.pi
            vectors = np.copysign(2 / np.pi / np.sinc(revolutions), w) * xyz
            channels = quantization.quantize_to_bytes((vectors * 127 + 128) / 255)
        else:
            largest_indices, components = quantization.encode_smallest_three(unit_quats)
            tags = largest_indices.astype(np.uint8) + _ROTATION_TAG_OFFSET
            channels = np.column_stack([quantization.quantize_to_bytes(components / 2 + 0.5), tags])
        return {}, [encode_texture(channels, self.size)]

    def encode_colors(self) -> MetaSection:
        codebook, labels = fit_scalar_codebook(self.splats.sh_dc)
        texture = encode_texture(np.column_stack([labels, self.opacity_codes]), self.size)
        return {"codebook": codebook.tolist()}, [texture]

    def encode_sh(self) -> MetaSection:
        palette, labels = fit_vector_palette(quantization.clip_magnitudes(self.splats.sh_rest))
        codebook, entries = fit_scalar_codebook(palette.reshape(-1, 3))
        palette_size = _PALETTE_COLUMNS * palette.shape[1], math.ceil(len(palette) / _PALETTE_COLUMNS)
        section = {"count": len(palette), "bands": self.splats.sh_degree, "codebook": codebook.tolist()}
        label_bytes = np.column_stack([labels & 255, labels >> 8])
        return section, [encode_texture(entries, palette_size), encode_texture(label_bytes, self.size)]
