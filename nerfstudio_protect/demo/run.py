"""The demo: watermarking and adversarial protection of a generated scene, with a figure for each."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from matplotlib.figure import Figure
from PIL import Image, ImageEnhance
from scipy.spatial.transform import Rotation

from nerfstudio_protect.demo.nerf import protect_sample
from nerfstudio_protect.demo.sample_scene import generate_sample_cameras, generate_sample_splats, write_dataset
from nerfstudio_protect.errors import OutputExistsError
from nerfstudio_protect.splats import attacks
from nerfstudio_protect.splats.formats import read_splats, write_splats
from nerfstudio_protect.splats.render import composite_to_uint8, render
from nerfstudio_protect.splats.scene import Splats, concatenate_splats
from nerfstudio_protect.utils.atomic_write import atomic_write
from nerfstudio_protect.utils.images import read_image
from nerfstudio_protect.utils.metrics import compute_psnr
from nerfstudio_protect.watermark.embedding import embed
from nerfstudio_protect.watermark.formatting import format_verdict
from nerfstudio_protect.watermark.highlight import highlight_matches
from nerfstudio_protect.watermark.keys import create_key
from nerfstudio_protect.watermark.report import describe, write_report
from nerfstudio_protect.watermark.verification import Verdict, Verifier

Panel = tuple[str, UInt8[np.ndarray, "height width 3"]]
"""A title and an image."""

PART_GAUSSIAN_COUNT = 4000
NERF_VIEW_COUNT = 4


def run_demo(output_directory: Path | None, print_line: Callable[[str], None]) -> list[Path]:
    """Run both parts of the demo, and return the paths of the two figures.

    `output_directory` must not exist. The default is a new subdirectory of the working directory. `print_line` receives
    the results as they become available.
    """
    if output_directory is None:
        output_directory = Path(Path(tempfile.mkdtemp(prefix="demo-", dir=".")).name)
    elif output_directory.exists():
        raise OutputExistsError(f"{output_directory} exists; the demo needs a new output directory")
    output_directory.mkdir(parents=True, exist_ok=True)
    return [run_watermark_demo(output_directory, print_line), run_nerf_demo(output_directory, print_line)]


def run_watermark_demo(directory: Path, print_line: Callable[[str], None]) -> Path:
    """Mark the sample scene, trace a part of the copy and a screenshot of it, and return the path of the figure."""
    print_line("1. Marking a splat for a buyer, then tracing a part of it in another scene, and a screenshot.")
    original, key = generate_sample_splats(), create_key(directory / "demo.key")
    write_splats(original, directory / "original.ply")
    embed(directory / "original.ply", directory / "sold.ply", key, "ACME, order 1042")
    marked_splats = read_splats(directory / "sold.ply")
    write_splats(_insert_part_into_host(marked_splats), directory / "suspect.spz")
    _save_screenshot(marked_splats, directory / "screenshot.jpg")

    verifier, verdicts = Verifier([key]), []
    for name in ("original.ply", "suspect.spz", "screenshot.jpg"):
        verdicts.append(verifier.verify(directory / name))
        print_line(format_verdict(verdicts[-1]))
    _, scene_verdict, screenshot_verdict = verdicts
    write_report(directory / "evidence.html", [key], [describe(screenshot_verdict), describe(scene_verdict)])

    suspect = read_splats(directory / "suspect.spz")
    highlighted_splats = highlight_matches(suspect, [attribution.match for attribution in scene_verdict.attributions])
    camera = generate_sample_cameras(8, 384)[5]
    renders = [render(splats, camera) for splats in (original, marked_splats, suspect, highlighted_splats)]
    images = [*map(composite_to_uint8, renders), read_image(directory / "screenshot.jpg")]
    titles = [
        "Original",
        f"Marked copy, {compute_psnr(images[0], images[1], renders[0][..., 3] >= 0.5):.1f} dB",
        "Another scene",
        f"Part: {_format_attribution(scene_verdict)}",
        f"Screenshot: {_format_attribution(screenshot_verdict)}",
    ]
    return _save_figure([list(zip(titles, images, strict=True))], directory / "splat.png")


def run_nerf_demo(directory: Path, print_line: Callable[[str], None]) -> Path:
    """Train and protect a NeRF of the sample scene, and return the path of the figure."""
    print_line("2. Training a small NeRF, then protecting it from an image classifier.")
    write_dataset(directory / "dataset")
    result = protect_sample(directory / "dataset", directory / "runs")
    for line in result.summary:
        print_line(line)
    print_line(f"To view it: ns-viewer --load-config {result.config_path}")
    rows = [
        [(f"{name}: {prediction}", image) for prediction, image in zip(predictions, images, strict=True)][
            :NERF_VIEW_COUNT
        ]
        for name, predictions, images in (
            ("Clean", result.clean_predictions, result.clean_images),
            ("Protected", result.protected_predictions, result.protected_images),
        )
    ]
    return _save_figure(rows, directory / "nerf.png")


def _insert_part_into_host(marked_splats: Splats) -> Splats:
    """Crop the top of `marked_splats`, rotate and scale it, and insert it into an unmarked scene."""
    part = marked_splats.take(
        attacks.find_nearest_rows(marked_splats, int(marked_splats.means[:, 2].argmax()), PART_GAUSSIAN_COUNT)
    )
    part = attacks.apply_similarity_transform(part, Rotation.from_euler("xz", [0.3, 1.0]), 0.7, np.array([0, 0, 0.4]))
    host = attacks.apply_color_grade(generate_sample_splats(seed=1), np.array([0.6, 0.9, 1]), np.array([0, 0.05, 0.3]))
    host = attacks.apply_similarity_transform(host, Rotation.from_euler("z", 2.0), 0.9, np.array([0, 0, -0.1]))
    return concatenate_splats([host, part])


def _save_screenshot(marked_splats: Splats, path: Path) -> None:
    """Render `marked_splats` on a dark background, crop it, reduce its saturation, and save it as JPEG."""
    pixels = composite_to_uint8(render(marked_splats, generate_sample_cameras(11, 900)[4]), background=0.15)
    with atomic_write(path) as temp_path:
        ImageEnhance.Color(Image.fromarray(pixels[60:800, 40:780])).enhance(0.8).save(temp_path, quality=75)


def _format_attribution(verdict: Verdict) -> str:
    return f'"{verdict.attributions[0].message}"' if verdict.found else "no mark found"


def _save_figure(rows: Sequence[Sequence[Panel]], path: Path) -> Path:
    figure = Figure(figsize=(2.8 * len(rows[0]), 3 * len(rows)), layout="constrained")
    for axes_row, panels in zip(figure.subplots(len(rows), len(rows[0]), squeeze=False), rows, strict=True):
        for axes, (title, image) in zip(axes_row, panels, strict=True):
            axes.imshow(image)
            axes.set_title(title, fontsize=11)
            axes.axis("off")
    with atomic_write(path) as temp_path:
        figure.savefig(temp_path, dpi=100, bbox_inches="tight")
    return path
