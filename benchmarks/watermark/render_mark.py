"""Measures embed --render-mark: python -m benchmarks.watermark.render_mark [SCENE...]

Screenshots are JPEG at quality 75, from held-out views, on white, black and gray in turn. The second renderer is
viser's WebGL renderer, in the Chromium on PATH. Delete the output directory to measure again.
"""

import io
from functools import partial

import numpy as np
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from benchmarks.common import compute_covered_psnr, format_table, get_data_directory, load_or_measure
from benchmarks.watermark.common import KEY, PAYLOAD, load_dataset_cameras, measure_part_detection_rate, parse_arguments
from nerfstudio_protect.splats.cameras import ViewSelector, pick_cameras
from nerfstudio_protect.splats.formats import read_splats, write_splats
from nerfstudio_protect.splats.render import composite_to_uint8, render
from nerfstudio_protect.utils.images import apply_jpeg_round_trip, is_image_file, read_image
from nerfstudio_protect.watermark.refined_scheme import STEPS_AFTER_RENDER_MARK
from nerfstudio_protect.watermark.refinement.staged_embedding import refine_splats
from nerfstudio_protect.watermark.render_mark.detection import SAMPLING_STRIDE, find_render_marks
from nerfstudio_protect.watermark.render_mark.embedding import embed_render_mark
from nerfstudio_protect.watermark.render_mark.histogram import compute_bin_weights, compute_log10_p, derive_bin_signs

VIEW_COUNT, IMAGE_SIZE = 30, 512
BROWSER_VIEW_COUNT = 6
NULL_PAYLOAD_COUNT = 2500
LOG10_THRESHOLDS = (-2, -3, -4, -5, -6)


def render_screenshots(splats, cameras):
    return [
        apply_jpeg_round_trip(composite_to_uint8(render(splats, camera), (1, 0, 0.5)[index % 3]))
        for index, camera in enumerate(cameras)
    ]


def detect_in_images(images):
    return [bool(find_render_marks(image, {KEY: [PAYLOAD]})) for image in images]


def measure_scene(path, output, rng):
    original = read_splats(path)
    copy = refine_splats(embed_render_mark(original, KEY, PAYLOAD), KEY, PAYLOAD, STEPS_AFTER_RENDER_MARK)
    write_splats(copy, output)
    cameras, dataset_cameras = pick_cameras(original, VIEW_COUNT, IMAGE_SIZE, seed=1), load_dataset_cameras(path)
    pair = [composite_to_uint8(render(splats, cameras[0].scale_resolution(1.5))) for splats in (original, copy)]
    Image.fromarray(np.hstack(pair)).save(output.with_suffix(".png"))
    return {
        "psnr": compute_covered_psnr(original, copy, cameras[::2]),
        "native": measure_part_detection_rate(copy, rng),
        "default": detect_in_images(render_screenshots(copy, cameras)),
        "large": detect_in_images(render_screenshots(copy, [camera.scale_resolution(2) for camera in cameras[::3]])),
        "small": detect_in_images(render_screenshots(copy, [camera.scale_resolution(0.5) for camera in cameras[::3]])),
        "close": detect_in_images(
            render_screenshots(copy, ViewSelector(original, IMAGE_SIZE).select_close_views(10, rng))
        ),
        "dataset": detect_in_images(
            render_screenshots(
                copy,
                [camera.scale_resolution(IMAGE_SIZE / camera.intrinsics.height) for camera in dataset_cameras[:10]],
            )
        ),
        "unmarked": detect_in_images(render_screenshots(original, cameras)),
    }


def measure_in_browser(output, rng):
    """Detect in screenshots from viser, which stores 8-bit base colors and half-precision covariances."""
    import viser

    from tests.browser import launch_chromium, open_page, wait_until

    splats = read_splats(output)
    selector = ViewSelector(splats, IMAGE_SIZE)
    axes = Rotation.from_quat(np.array(splats.quats), scalar_first=True).as_matrix()
    axes = axes * np.exp(splats.log_scales_3d)[:, None] / selector.radius
    server = viser.ViserServer(host="127.0.0.1", verbose=False)
    server.scene._add_gaussian_splats(
        "/scene",
        centers=(splats.means - selector.center) / selector.radius,
        covariances=axes @ axes.transpose(0, 2, 1),
        rgbs=splats.colors.clip(0, 1),
        opacities=splats.opacities[:, None],
    )
    images = []
    with launch_chromium() as browser:
        page = open_page(browser, f"http://127.0.0.1:{server.get_port()}")
        (client,) = wait_until(lambda: page.wait_for_timeout(200) or server.get_clients(), "the page").values()
        # Software WebGL is slow, so frames are rendered only on demand.
        page.evaluate("window.pending = []; window.requestAnimationFrame = draw => pending.push(draw); null")
        for camera in pick_cameras(splats, BROWSER_VIEW_COUNT, IMAGE_SIZE, seed=2):
            position = (camera.position - selector.center) / selector.radius
            client.camera.fov = 2 * np.arctan(camera.intrinsics.cy / camera.intrinsics.fy)
            client.camera.up_direction, client.camera.position = -camera.rotation[1], position
            client.camera.look_at = position + 3 * camera.rotation[2]
            for _ in range(4):  # The camera moves, a worker sorts, and the new order is drawn.
                page.wait_for_timeout(500)
                page.evaluate("pending.splice(0).forEach(draw => draw(performance.now()))")
            screenshot = page.screenshot(type="jpeg", quality=75, clip={"x": 150, "y": 0, "width": 600, "height": 600})
            images.append(np.array(Image.open(io.BytesIO(screenshot))))
    server.stop()
    Image.fromarray(np.hstack(images[:3])).save(output.with_suffix(".browser.png"))
    return detect_in_images(images)


def measure_false_positives(scenes, rng):
    """Test unmarked renders and photographs against NULL_PAYLOAD_COUNT payloads each."""
    directory = get_data_directory() / "scenes"
    sources = {
        "Unmarked renders": [
            screenshot
            for s in map(read_splats, scenes)
            for screenshot in render_screenshots(s, pick_cameras(s, 30, IMAGE_SIZE))
        ],
        "Real photos": [read_image(file) for file in sorted((directory / "bedroom").rglob("*")) if is_image_file(file)],
        "Synthetic dataset images": [read_image(file) for file in sorted(directory.glob("*/images/*.png"))[::2]],
    }
    weights = {
        name: torch.stack([compute_bin_weights(torch.tensor(image) / 255, SAMPLING_STRIDE) for image in images])
        for name, images in sources.items()
    }
    scores = {name: [] for name in sources}
    for payloads in np.arange(NULL_PAYLOAD_COUNT).reshape(-1, 100):
        signs = torch.stack([derive_bin_signs(KEY, int(payload)) for payload in payloads], dim=1)
        for name in sources:
            scores[name] += (weights[name] @ signs).flatten().tolist()
    log10_p_values = {
        name: np.array([compute_log10_p(score) for score in values if score > 2]) for name, values in scores.items()
    }
    return [
        [
            name,
            len(sources[name]),
            f"{len(scores[name]):,}",
            *(int((log10_p_values[name] <= threshold).sum()) for threshold in LOG10_THRESHOLDS),
        ]
        for name in sources
    ]


def main():
    arguments = parse_arguments(__doc__, "render-mark", parts="copies browser null")
    rows = []
    for path in arguments.scenes:
        name = path.name.split(".")[0]
        output = arguments.output / f"{name}.ply"
        result = load_or_measure(arguments.output, name, partial(measure_scene, path, output))
        result["browser"] = []
        if "browser" in arguments.parts:
            result["browser"] = load_or_measure(
                arguments.output, f"{name} in a browser", partial(measure_in_browser, output)
            )
        cases = (result[case] for case in ("default", "large", "small", "close", "dataset", "browser", "unmarked"))
        counts = (f"{sum(case)}/{len(case)}" if case else "" for case in cases)
        rows.append((name, f"{result['psnr']:.1f}", f"{result['native']:.1%}", *counts))
    header = "Scene", "dB", "Native, parts of 512", "512 px", "1,024 px", "256 px", "Close-ups", "Dataset cameras"
    print(format_table((*header, "WebGL", "Unmarked"), rows))
    if "null" in arguments.parts:
        false_positives = load_or_measure(
            arguments.output, "false positives", partial(measure_false_positives, arguments.scenes)
        )
        print(
            "",
            format_table(
                ("Images", "Count", "Tests", *(f"p ≤ 1e{threshold}" for threshold in LOG10_THRESHOLDS)), false_positives
            ),
            sep="\n",
        )


if __name__ == "__main__":
    main()
