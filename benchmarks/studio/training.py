"""splatfacto-ngsmarker against the same training without a watermark: python -m benchmarks.studio.training

All runs of a scene have the same seed, so they are identical until the mark step. The schedule is splatfacto's, scaled
down for a CPU. The two base-run cases continue the unmarked run for a tenth as many steps. Results are cached in the
output directory.
"""

import argparse
import shutil
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from nerfstudio.data.dataparsers.blender_dataparser import BlenderDataParserConfig
from PIL import Image

from benchmarks.common import compute_covered_psnr, format_table, get_data_directory, load_or_measure
from benchmarks.watermark.common import KEY, PAYLOAD, get_key_path, measure_part_detection_rate
from nerfstudio_protect.demo.sample_scene import write_transforms
from nerfstudio_protect.splats.formats import read_splats, write_splats
from nerfstudio_protect.splats.raster.types import Intrinsics
from nerfstudio_protect.splats.render import Camera, composite_to_uint8, render
from nerfstudio_protect.studio.ngsmarker.config import create_default_config
from nerfstudio_protect.utils.metrics import compute_psnr
from nerfstudio_protect.watermark.issuer import Issuer
from nerfstudio_protect.watermark.keys import load_key
from nerfstudio_protect.watermark.radiance.detection import Original, detect_in_images
from nerfstudio_protect.watermark.radiance.scoring import score_seeds
from nerfstudio_protect.watermark.seeds import derive_seeds

SMALL_OBJECT_SCENES = ("book", "bluebell", "cup", "laptop")
"""These objects cover a small part of the frame, so their gradients are small."""
SCREENSHOT_COUNT, SCREENSHOT_SIZE = 4, 800


def create_config(scene, step_count, output_directory, run_name):
    config = create_default_config()
    config.output_dir, config.timestamp, config.max_num_iterations = output_directory, run_name, step_count
    config.vis, config.steps_per_eval_image, config.steps_per_eval_all_images = "none", 0, 0
    config.logging.local_writer.enable = False
    config.optimizers["means"]["scheduler"].max_steps = step_count
    config.optimizers["means"]["scheduler"].lr_final = 1.6e-5
    model, datamanager = config.pipeline.model, config.pipeline.datamanager
    datamanager.data = get_data_directory() / "scenes" / scene
    if (datamanager.data / "transforms_train.json").exists():
        datamanager.dataparser = BlenderDataParserConfig(alpha_color=None)
    model.resolution_schedule, model.sh_degree_interval = step_count // 4, step_count // 6
    model.stop_split_at, model.warmup_length = step_count * 2 // 3, 200
    model.num_random, model.random_scale = 20_000, 3.0
    model.cull_alpha_thresh = 0.11  # Just above the initial opacity, which prunes Gaussians that no image shows.
    if scene in SMALL_OBJECT_SCENES:
        model.random_scale, model.densify_grad_thresh = 1.2, 1e-4
    return config


def convert_cameras(cameras):
    """Convert nerfstudio's `Cameras` to a list of `Camera`."""
    rows = torch.cat([cameras.fx, cameras.fy, cameras.cx, cameras.cy, cameras.width, cameras.height], dim=1).tolist()
    return [
        Camera(pose[:, 3], (pose[:, :3] * [1, -1, -1]).T, Intrinsics(*row[:4], int(row[4]), int(row[5])))
        for pose, row in zip(cameras.camera_to_worlds.double().numpy(force=True), rows, strict=True)
    ]


def compute_eval_psnr(pipeline, image_path):
    """Return the mean PSNR on the evaluation images, and save the first one beside its render."""
    pipeline.eval()
    pairs = []
    for camera, batch in pipeline.datamanager.fixed_indices_eval_dataloader:
        outputs = pipeline.model.get_outputs_for_camera(camera)
        expected_image = pipeline.model.composite_with_background(batch["image"] / 255, outputs["background"])
        pairs.append((expected_image.cpu(), outputs["rgb"].cpu()))
    Image.fromarray((255 * torch.cat(pairs[0], dim=1)).byte().numpy()).save(image_path)
    return float(np.mean([compute_psnr(*pair) for pair in pairs]))


def measure_mark(model, cameras):
    """Compare a marked model with its original and with a plain `embed` of that original, and read its screenshots."""
    issuer = Issuer(load_key(model.config.key))
    saved_original = issuer.get_saved_original(bytes(model.original_sha256.tolist()).hex())
    original, cameras = (
        read_splats(saved_original.path),
        cameras[:: max(1, len(cameras) // SCREENSHOT_COUNT)][:SCREENSHOT_COUNT],
    )
    embedded_splats = issuer.mark_scene(original, saved_original, issuer.resolve_buyer(payload=PAYLOAD)).splats
    result = {}
    for name, splats in {"trained": model.copy_splats(), "embedded": embedded_splats}.items():
        z_scores = []
        for camera in cameras:
            image = composite_to_uint8(render(splats, camera.resize(SCREENSHOT_SIZE)))
            detections = detect_in_images([image], [Original(saved_original.sha256, lambda: original)])
            votes = next((detection.votes for detection in detections), None)
            z_scores.append(
                0 if votes is None else score_seeds(votes, saved_original.sha256, derive_seeds(KEY, [PAYLOAD]))[0].z
            )
        result[name] = f"{compute_covered_psnr(original, splats, cameras):.1f} dB, z = {np.median(z_scores):.1f}"
    return result


def measure_run(scene, step_count, output_directory, run_name, rng):
    config = create_config(scene, step_count, output_directory, run_name)
    model_config = config.pipeline.model
    if run_name.endswith("unmarked"):
        model_config.unmarked = True
    else:
        model_config.key, model_config.payload = get_key_path(output_directory), f"{PAYLOAD:016x}"
    if run_name.startswith("base-run"):
        config.pipeline.base_run = create_config(scene, step_count, output_directory, "unmarked").get_base_dir()
        model_config.mark_steps = step_count // 10
    shutil.rmtree(config.get_base_dir(), ignore_errors=True)
    config.set_timestamp()
    config.save_config()
    torch.manual_seed(config.machine.seed)
    start_time = time.process_time()
    trainer = config.setup()
    trainer.setup()
    trainer.train()
    result = {"cpu_seconds": time.process_time() - start_time}
    splats, scene_path = trainer.model.copy_splats(), output_directory / f"{scene}.ply"
    cameras = convert_cameras(trainer.pipeline.datamanager.eval_dataset.cameras)
    if run_name == "unmarked":
        write_splats(splats, scene_path)
        write_transforms(output_directory, cameras)
        (output_directory / "transforms.json").replace(scene_path.with_suffix(".json"))
    if not model_config.unmarked:
        result |= measure_mark(trainer.model, cameras)
    psnr = compute_eval_psnr(trainer.pipeline, output_directory / f"{scene} {run_name}.png")
    return result | {"gaussians": len(splats), "psnr": psnr, "read": measure_part_detection_rate(splats, rng)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", nargs="*", default=["mic", "desk", "bedroom"])
    parser.add_argument("--runs", nargs="+", default=["unmarked", "marked", "base-run-unmarked", "base-run"])
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--output", type=Path, default=Path("benchmark-results/training"))
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    rows = []
    for scene in arguments.scenes:
        for run_name in arguments.runs:
            measure = partial(measure_run, scene, arguments.steps, arguments.output, run_name)
            result = load_or_measure(arguments.output, f"{scene} {run_name}", measure)
            cells = "{gaussians:,};{psnr:.2f};{cpu_seconds:.1f};{read:.0%}".format(**result).split(";")
            rows.append((scene, run_name, *cells, result.get("trained", ""), result.get("embedded", "")))
    header = ("Scene", "Run", "Gaussians", "Test PSNR, dB", "CPU s", "Parts of 512 read")
    print(format_table((*header, "Against the original, and a screenshot's z", "The same after plain embed"), rows))


if __name__ == "__main__":
    main()
