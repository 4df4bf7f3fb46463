"""Utilities that the benchmarks of progressive embedding share."""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.common import get_data_directory
from benchmarks.keyed.trials import create_seeded_key, take_random_part
from nerfstudio_protect.splats.cameras import read_cameras
from nerfstudio_protect.splats.formats import splat_files
from nerfstudio_protect.watermark.keyed.finding import find_marks
from nerfstudio_protect.watermark.keys import create_key

KEY = create_seeded_key("progressive")
PAYLOAD = KEY.derive_payload("progressive")
PART_COUNT = 200


def get_key_path(directory):
    """Return the path of a key file for KEY in `directory`, which is created if necessary."""
    path = directory / "benchmark.key"
    return path if path.exists() else create_key(path, KEY.secret).path


def measure_part_detection_rate(splats, rng, row_count=512):
    """Return the fraction of random parts from which a blind search decodes PAYLOAD."""
    results = (find_marks(take_random_part(splats, row_count, rng), {KEY: []}) for _ in range(PART_COUNT))
    return float(np.mean([[match.payload for match in matches] == [PAYLOAD] for matches in results]))


def parse_arguments(description, benchmark_name, **option_defaults):
    """Parse scene paths, --output and the options in `option_defaults`, and create the output directory."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("scenes", type=Path, nargs="*", help="default: the scenes in $NS_PROTECT_DATA/splats")
    parser.add_argument("--output", type=Path, default=Path("benchmark-results", benchmark_name))
    for option, default in option_defaults.items():
        parser.add_argument(f"--{option}", default=default, type=type(default))
    arguments = parser.parse_args()
    arguments.scenes = arguments.scenes or splat_files(get_data_directory() / "splats")
    arguments.output.mkdir(parents=True, exist_ok=True)
    return arguments


def load_dataset_cameras(scene_path):
    """Return the cameras in SCENE.json, a transforms.json in the frame of the scene, or [] if there is none."""
    path = scene_path.with_suffix(".json")
    return read_cameras(path) if path.exists() else []
