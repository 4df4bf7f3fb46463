"""Screenshots of splat-transform's HTML viewer in headless Chromium."""

import io
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from nerfstudio_protect.splats.formats import write_splats
from nerfstudio_protect.utils.images import read_image

WIDTH, HEIGHT = 800, 600
_TO_VIEWER = np.diag([-1, -1, 1])
"""The viewer rotates a scene by 180 degrees about z."""
_SHOW_VIEW = """async ({position, quaternion, fov, near, background}) => {
    const camera = app.root.findComponent("camera");
    app.on("update", () => {  // The last handler overrides the viewer's own camera controller.
        camera.entity.setPosition(...position);
        camera.entity.setRotation(...quaternion);
        Object.assign(camera, {fov, nearClip: near, farClip: 1e4 * near});
        camera.clearColor = camera.clearColor.clone().set(...background, 1);
    });
    for (let frame = 0; frame < 2; frame++) {  // A worker sorts the Gaussians after the first frame.
        app.renderNextFrame = true;
        await new Promise(resolve => app.once("frameend", resolve));
        await new Promise(resolve => setTimeout(resolve, 1500));
    }
}"""


def take_browser_screenshots(splats, cameras, rng):
    """Export `splats` to the viewer, which stores them as SOG, and capture each of `cameras` over a random color."""
    from tests.browser import launch_chromium

    with tempfile.TemporaryDirectory() as directory, launch_chromium() as browser:
        scene_path, page_path = Path(directory, "scene.ply"), Path(directory, "scene.html")
        # Clustering the higher SH bands without a GPU takes many minutes.
        write_splats(splats.drop_sh_rest(), scene_path)
        subprocess.run(["splat-transform", "--quiet", "--gpu", "cpu", scene_path, page_path], check=True)
        page = browser.new_page(viewport={"width": WIDTH, "height": HEIGHT})
        page.set_default_timeout(120_000)
        page.route("http*://**", lambda route: route.abort())
        page.goto(f"{page_path.as_uri()}?webgl&noui&noanim")
        page.wait_for_function("Boolean(window.app)", polling=500)
        screenshots = []
        for camera in cameras:
            camera_to_world = _TO_VIEWER @ camera.rotation.T * [1, -1, -1]
            state = {
                "position": (_TO_VIEWER @ camera.position).tolist(),
                "quaternion": Rotation.from_matrix(camera_to_world).as_quat().tolist(),
                "fov": np.degrees(2 * np.arctan(camera.intrinsics.width / 2 / camera.intrinsics.fx)),
                "near": camera.intrinsics.near,
                "background": rng.random(3).tolist(),
            }
            page.evaluate(_SHOW_VIEW, state)
            screenshots.append(read_image(io.BytesIO(page.screenshot())))
        return screenshots
