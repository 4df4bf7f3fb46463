"""Encoders for the formats and containers that the product only reads, or that other tools write differently."""

import base64
import gzip
import io
import json
import struct
import tarfile
from collections import OrderedDict

import numpy as np
from plyfile import PlyData, PlyElement

from nerfstudio_protect.splats.formats import write_splats
from nerfstudio_protect.splats.formats.sog import encode_files
from tests.formats.scenes import get_properties

FACES = np.array([([0, 1, 2], 7), ([3, 4, 5], 8)], [("vertex_indices", "i4", 3), ("flags", "u1")])


def write_ply(path, columns, before=(), after=(), crlf=False, **options):
    """Write `columns` as the vertices of a PLY file with plyfile, between the elements `before` and `after`."""
    rows = np.rec.fromarrays(list(columns.values()), names=list(columns))
    elements = [PlyElement.describe(data, name) for name, data in (*before, ("vertex", rows), *after)]
    PlyData(elements, **options).write(path)
    if crlf:
        data = path.read_bytes()
        end = len(data) if options.get("text") else data.index(b"end_header\n") + 11
        path.write_bytes(data[:end].replace(b"\n", b"\r\n") + data[end:])
    return path


def write_csv(path, splats):
    columns = get_properties(splats)
    np.savetxt(path, np.column_stack(list(columns.values())), "%.9g", ",", header=",".join(columns), comments="")
    return path


def create_parameters(splats):
    """Return the splatfacto parameters of `splats`, including views and non-contiguous tensors."""
    import torch

    sh = torch.from_numpy(np.concatenate([splats.sh_dc[:, None], splats.sh_rest], axis=1))
    return {
        "means": torch.nn.Parameter(torch.from_numpy(splats.means)),
        "scales": torch.from_numpy(splats.log_scales),
        "quats": torch.from_numpy(splats.quats).T.contiguous().T,
        "opacities": torch.from_numpy(splats.opacity_logits[:, None]),
        "features_dc": sh[:, 0],
        "features_rest": sh[:, 1:],
    }


def write_checkpoint(path, parameters, prefix="_model.gauss_params.", protocol=2, **overrides):
    import torch

    state = OrderedDict((prefix + name, tensor) for name, tensor in parameters.items())
    state._metadata = {"": {"version": 1}}
    optimizers = {"means": {"state": {0: {"step": torch.tensor(9.0)}}, "param_groups": [{"lr": np.float64(1e-4)}]}}
    torch.save({"step": 9, "pipeline": state, "optimizers": optimizers} | overrides, path, pickle_protocol=protocol)
    return path


def encode_splats(splats, suffix):
    file = io.BytesIO()
    write_splats(splats, file, suffix)
    return file.getvalue()


def pack_spz_header(version, row_count=1, degree=0, flags=0, fractional_bits=12):
    return struct.pack("<4sIIBBBB", b"NGSP", version, row_count, degree, fractional_bits, flags, 0)


def encode_spz_gaussian(version, extensions=b""):
    """Return an antialiased spz file with one Gaussian at (1, 2, -3), rotated by 60 degrees about y."""
    fixed_point = b"".join((4096 * value).to_bytes(3, "little", signed=True) for value in (1, 2, -3))
    position = struct.pack("<3e", 1, 2, -3) if version == 1 else fixed_point
    rotation = bytes([128, 191, 128]) if version < 3 else struct.pack("<I", 3 << 30 | 361 << 10)
    body = position + bytes([51, 0, 255, 204, 160, 144, 128]) + rotation + bytes([192] * 9)
    return gzip.compress(pack_spz_header(version, 1, 1, 2 * bool(extensions) + 1) + body + extensions)


def write_lod_spz(path, splats):
    """Write Spark's level-of-detail tree: row i has the children 8i + 1 to 8i + 8, and an opacity of 1.6 if any."""
    row_count = len(splats)
    child_starts = 8 * np.arange(row_count) + 1
    child_counts = np.clip(row_count - child_starts, 0, 8)
    positions = np.rint(splats.means * 4096).astype("<i4", order="C").view("u1").reshape(-1, 3, 4)[:, :, :3]
    streams = [
        positions,
        _quantize_to_bytes(np.where(child_counts > 0, 1.6, splats.opacities) / 2),
        _quantize_to_bytes(splats.sh_dc * 0.15 + 0.5),
        _quantize_to_bytes((splats.log_scales + 10) * 16 / 255),
        _quantize_to_bytes(_normalize_quats(splats.quats)[:, 1:] * np.copysign(0.5, splats.quats[:, :1]) + 0.5),
        _quantize_to_bytes((splats.sh_rest + 1) * 128 / 255),
        child_counts.astype("<u2"),
        np.where(child_counts > 0, child_starts, 0).astype("<u4"),
    ]
    header = pack_spz_header(2, row_count, splats.sh_degree, 0x80)
    path.write_bytes(gzip.compress(header + b"".join(stream.tobytes() for stream in streams), 1))
    return path


def write_streamed_sog(directory, levels, **overrides):
    """Write one chunk for each scene in `levels`, of which the first is the finest."""
    for level, splats in enumerate(levels):
        (directory / f"{level}_0").mkdir(parents=True)
        for name, data in encode_files(splats).items():
            (directory / f"{level}_0" / name).write_bytes(data)
    bound = {"min": (levels[0].means.min(axis=0) - 1).tolist(), "max": (levels[0].means.max(axis=0) + 1).tolist()}
    references = {level: {"file": level, "offset": 0, "count": len(splats)} for level, splats in enumerate(levels)}
    index = {
        "version": 1,
        "lodLevels": len(levels),
        "filenames": [f"{level}_0/meta.json" for level in references],
        "tree": {"bound": bound, "lods": references},
    }
    (directory / "lod-meta.json").write_text(json.dumps(index | overrides))
    return directory


def write_ksplat(path, splats, level=1, section_count=2):
    """Write a .ksplat file at compression `level`, with full buckets of 256 rows and a partial one per section."""
    position_dtype, float_dtype, sh_dtype = (("<f4",) * 3, ("<u2", "<f2", "<f2"), ("<u2", "<f2", "u1"))[level]
    headers, bodies = [], []
    for rows in np.array_split(np.arange(len(splats)), section_count):
        section = splats.take(rows)
        centers = section.means[::256] if level else np.empty((0, 3), np.float32)
        full_count, remainder = divmod(len(section), 256) if level else (0, 0)
        positions, block_size = section.means, 0
        if level:
            offsets = section.means - centers.repeat(256, axis=0)[: len(section)]
            block_size = 2.01 * np.abs(offsets).max()
            positions = np.rint(offsets / (block_size / 2) * 32767 + 32767)
        bands = [section.sh_rest[:, band**2 - 1 : (band + 1) ** 2 - 1] for band in range(1, 4)]
        sh = np.hstack([band.transpose(0, 2, 1).reshape(len(section), -1) for band in bands])
        columns = [
            positions.astype(position_dtype),
            np.exp(section.log_scales).astype(float_dtype),
            _normalize_quats(section.quats).astype(float_dtype),
            _quantize_to_bytes(np.column_stack([section.colors, section.opacities])),
            _quantize_to_bytes(sh / 3 + 0.5) if level == 2 else sh.astype(sh_dtype),
        ]
        sizes = len(section), len(section), 256, len(centers), block_size, 12, 32767, 0, full_count, bool(remainder)
        headers.append(struct.pack("<IIIIfHxxIIIIH", *sizes, section.sh_degree).ljust(1024, b"\0"))
        partial_sizes = struct.pack("<I", remainder) if remainder else b""
        bodies.append(partial_sizes + centers.astype("<f4").tobytes() + _interleave_columns(columns))
    header = struct.pack("<BBxxIIIIH", 0, 1, section_count, section_count, len(splats), len(splats), level)
    path.write_bytes(b"".join([header.ljust(4096, b"\0"), *headers, *bodies]))
    return path


def write_lcc(directory, levels, environment=None):
    """Write an LCC scene with two spatial units and one level per scene in `levels`, whose SH degree is 0 or 3."""
    directory.mkdir()
    max_scale, has_sh = max(float(np.exp(splats.log_scales.max())) for splats in levels), levels[0].sh_degree == 3
    index, data, sh_data = bytearray(), bytearray(), bytearray()
    for unit in range(2):
        index += struct.pack("<hh", unit, 0)
        for splats in levels:
            rows, sh_rows = _encode_lcc_rows(splats.take(np.array_split(np.arange(len(splats)), 2)[unit]), max_scale)
            index += struct.pack("<IQI", len(rows), len(data), rows.nbytes)
            data += rows.tobytes()
            sh_data += sh_rows.tobytes()
    files = {"index.bin": index, "data.bin": data} | ({"shcoef.bin": sh_data} if has_sh else {})
    if environment is not None:
        files["environment.bin"] = _interleave_columns(_encode_lcc_rows(environment, max_scale)[: 1 + has_sh])
    for name, content in files.items():
        (directory / name).write_bytes(content)
    meta = {
        "totalLevel": len(levels),
        "splats": [len(splats) for splats in levels],
        "fileType": "Quality" if has_sh else "Portable",
        "attributes": [
            {"name": "scale", "min": [1e-7] * 3, "max": [max_scale] * 3},
            {"name": "shcoef", "min": [-1] * 3, "max": [1] * 3},
        ],
    }
    (directory / "meta.lcc").write_text(json.dumps(meta))
    return directory / "meta.lcc"


def _encode_lcc_rows(splats, max_scale):
    xyzw = np.roll(_normalize_quats(splats.quats), -1, axis=1)
    largest_indices = np.abs(xyzw).argmax(axis=1)
    xyzw *= np.sign(xyzw[np.arange(len(xyzw)), largest_indices])[:, None]
    other_components = np.rint(
        (xyzw[np.arange(4) != largest_indices[:, None]].reshape(-1, 3) / 2**0.5 + 0.5) * 1023
    ).astype(np.int64)
    columns = [
        splats.means.astype("<f4"),
        _quantize_to_bytes(np.column_stack([splats.colors, splats.opacities])),
        np.rint(np.exp(splats.log_scales) / max_scale * 65535).clip(0, 65535).astype("<u2"),
        ((other_components << [0, 10, 20]).sum(axis=1) + (largest_indices << 30)).astype("<u4")[:, None],
        np.zeros((len(splats), 3), "<u2"),
    ]
    sh_codes = np.rint((splats.sh_rest.clip(-1, 1) + 1) / 2 * np.float32([2047, 1023, 2047])).astype("<u4")
    sh_words = np.zeros((len(splats), 16), "<u4")
    sh_words[:, : sh_codes.shape[1]] = sh_codes[..., 0] | sh_codes[..., 1] << 11 | sh_codes[..., 2] << 21
    return np.frombuffer(_interleave_columns(columns), "u1").reshape(-1, 32), sh_words


def write_lcc2(directory, levels, suffix=".sog"):
    """Write an LCC2 scene with one chunk for each scene in `levels`, of which the first is the finest."""
    (directory / "data").mkdir(parents=True)
    children = []
    for level, splats in enumerate(levels):
        write_splats(splats, directory / f"data/{level}{suffix}")
        children = [{"data": {"3dgs": {"name": level, "start": 0, "count": len(splats)}}, "child": children}]
    row_counts = [len(splats) for splats in levels]
    root = {"splatFiles": [f"data/{level}{suffix}" for level in range(len(levels))], "child": children}
    meta = {"totalSplats": sum(row_counts), "lodSplats": row_counts, "totalLevels": len(levels), "splatType": suffix}
    (directory / "meta.lcc2").write_text(json.dumps(meta | {"root": root}))
    return directory / "meta.lcc2"


def encode_page(*contents):
    """Return an HTML page with each of `contents` as a base64 data URI in a script."""
    uris = [f"data:application/octet-stream;base64,{base64.b64encode(content).decode()}" for content in contents]
    return f"<!DOCTYPE html><html><body><script>load({json.dumps(uris)})</script></body></html>".encode()


def encode_tar(files, compression=""):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=f"w:{compression}") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return file.getvalue()


def encode_unity_package(files):
    members = {}
    for index, (name, data) in enumerate(files.items()):
        members |= {f"./{index:032x}/asset": data, f"./{index:032x}/pathname": f"{name}\n00".encode()}
    return gzip.compress(encode_tar(members), 1)


def split_glb(data):
    """Return the parsed JSON chunk and the binary chunk of a glb file."""
    (length,) = struct.unpack_from("<I", data, 12)
    return json.loads(data[20 : 20 + length]), data[28 + length :]


def join_glb(document, binary):
    text = json.dumps(document).encode()
    text, binary = text + b" " * (-len(text) % 4), binary + bytes(-len(binary) % 4)
    chunks = struct.pack("<I4s", len(text), b"JSON") + text + struct.pack("<I4s", len(binary), b"BIN\0") + binary
    return struct.pack("<4sII", b"glTF", 2, 12 + len(chunks)) + chunks


def _normalize_quats(quats):
    return quats / np.linalg.norm(quats, axis=1, keepdims=True)


def _quantize_to_bytes(fractions):
    return np.rint(np.clip(fractions, 0, 1) * 255).astype("u1")


def _interleave_columns(columns):
    return np.hstack([np.ascontiguousarray(column).view("u1") for column in columns]).tobytes()
