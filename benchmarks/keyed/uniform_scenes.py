"""Distortion and detection in scenes with few distinct shapes and colors."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.common import compute_covered_psnr, get_data_directory
from benchmarks.keyed.trials import COPY_COUNT, IMAGE_SIZE, MarkedCopy, take_random_part
from nerfstudio_protect.splats.cameras import pick_cameras
from nerfstudio_protect.splats.formats import read_splats, write_splats
from tests.watermark.scenes import generate_voxel_sphere

SCENE_PATHS = ("formats/bob-from-mesh.splat", "cases/from-mesh.splat", "cases/one-scale.ply")
OUTPUT_SUFFIXES = (".splat", ".spz")
PARTS_PER_COPY = 3
VIEW_COUNT = 4


def measure_uniform_scenes(rng):
    """Return, for each scene, the PSNR of its copies and the detections in tenths of them, by suffix and mode."""
    originals = {name.split("/")[1]: read_splats(get_data_directory() / name) for name in SCENE_PATHS}
    mesh = originals["bob-from-mesh.splat"].take(slice(None))
    originals |= {
        "Bob as 2DGS": replace(mesh, log_scales=mesh.log_scales[:, :2]),
        "Bob in one color": replace(mesh, sh_dc=np.zeros_like(mesh.sh_dc)),
        "Voxels in four colors": generate_voxel_sphere([[0.8, 0.2, 0.2], [0.2, 0.6, 0.3], [0.9] * 3, [0.1, 0.1, 0.4]]),
        "Gray voxels": generate_voxel_sphere([[0.5] * 3]),
        "White voxels": generate_voxel_sphere([[1.0] * 3]),
    }
    with TemporaryDirectory() as directory:
        return {name: measure_copies(name, original, Path(directory), rng) for name, original in originals.items()}


def measure_copies(name, original, directory, rng):
    cameras, outcomes = pick_cameras(original, VIEW_COUNT, IMAGE_SIZE), {}
    for copy in (MarkedCopy(original, f"{name} {index}") for index in range(COPY_COUNT)):
        outcomes.setdefault("psnr", []).append(compute_covered_psnr(original, copy.splats, cameras))
        for suffix in OUTPUT_SUFFIXES:
            write_splats(copy.splats, path := directory / f"copy{suffix}")
            suspect = read_splats(path)
            parts = [take_random_part(suspect, len(suspect) // 10, rng) for _ in range(PARTS_PER_COPY)]
            outcomes.setdefault(f"{suffix}, whole", []).append(copy.is_detected(suspect, is_payload_known=True))
            for mode in ("known", "blind"):
                outcomes.setdefault(f"{suffix}, {mode}", []).extend(copy.is_detected(p, mode == "known") for p in parts)
    return outcomes
