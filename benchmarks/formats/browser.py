"""Compare renders of marked copies and their sources in headless Chromium, with the SuperSplat viewer and engine."""

import io
import json
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from PIL import Image

from nerfstudio_protect import embed, write_splats
from tests.browser import launch_chromium

ORIGIN = "http://localhost/"
"""Playwright fulfills every request from the benchmark's directory, so no server is involved."""
IMAGE_SIZE = 400
FIELD_OF_VIEW = 45
ENGINE_PAGE = """<!doctype html><body style="margin: 0"><canvas></canvas><script type="module">
import * as pc from "./playcanvas.mjs";
const {cameras: [{initial}]} = await (await fetch("settings.json")).json();
const options = {graphicsDeviceOptions: {antialias: false}};
const app = window.app = new pc.Application(document.querySelector("canvas"), options);
app.setCanvasFillMode(pc.FILLMODE_FILL_WINDOW);
app.setCanvasResolution(pc.RESOLUTION_AUTO);
app.autoRender = false;
const camera = new pc.Entity();
camera.addComponent("camera", {fov: initial.fov, clearColor: pc.Color.BLACK, nearClip: 0.01});
app.root.addChild(camera);
camera.setPosition(...initial.position);
camera.lookAt(...initial.target);
app.assets.loadFromUrl(new URLSearchParams(location.search).get("content"), "container", (error, asset) => {
    app.root.addChild(asset.resource.instantiateRenderEntity());
    app.start();
    window.firstFrame();
});
</script>"""
"""The SuperSplat viewer does not load glb, so that format is rendered with the engine that the viewer is built on."""
RENDER_FRAMES_SCRIPT = """async () => {
    for (let frame = 0; frame < 4; frame++) {  // A worker sorts the Gaussians between frames.
        app.renderNextFrame = true;
        await new Promise(resolve => app.once("frameend", resolve));
        await new Promise(resolve => setTimeout(resolve, 1000));
    }
}"""


def measure_browser_renders(directory, splats, key):
    """Return the PSNR of each marked copy against its source, and save the screenshots as screenshots.png."""
    create_site(directory, splats)
    embed(directory / "source.glb", directory / "marked.glb", key, "Buyer A")
    embed(directory / "source", directory / "marked", key, "Buyer A")
    embed(directory / "source.ply", directory / "converted.glb", key, "Buyer A")
    comparisons = {
        "marked streamed SOG": ("source/lod-meta.json", "marked/lod-meta.json"),
        "marked glb": ("source.glb", "marked.glb"),
        "PLY marked as glb, against splat-transform's glb": ("source.glb", "converted.glb"),
    }
    with launch_chromium() as browser:
        contents = dict.fromkeys(content for pair in comparisons.values() for content in pair)
        images = {content: take_screenshot(browser, directory, content) for content in contents}
    Image.fromarray(np.hstack(list(images.values()))).save(directory / "screenshots.png")
    psnrs = {name: compute_psnr(images[source], images[copy]) for name, (source, copy) in comparisons.items()}
    return psnrs | {
        "control: the source glb, mirrored": compute_psnr(images["source.glb"], images["source.glb"][:, ::-1])
    }


def create_site(directory, splats):
    """Write the viewer, the engine, and splat-transform's glb and streamed SOG of `splats` to `directory`."""
    write_splats(splats, directory / "source.ply")
    write_splats(splats.take(slice(None, None, 4)), directory / "coarse.ply")
    write_splats(splats.take(slice(16)), directory / "placeholder.ply")
    for arguments in (
        "source.ply source.glb",
        "source.ply -l 0 coarse.ply -l 1 source/lod-meta.json",
        "--unbundled placeholder.ply viewer.html",
    ):
        subprocess.run(["splat-transform", "-q", "-g", "cpu", *arguments.split()], cwd=directory, check=True)
    packages = Path(shutil.which("splat-transform")).resolve().parents
    shutil.copy(next(path for parent in packages for path in parent.glob("playcanvas/build/playcanvas.mjs")), directory)
    (directory / "engine.html").write_text(ENGINE_PAGE)
    low, high = np.percentile(splats.means * [-1, -1, 1], [1, 99], axis=0)
    target = (low + high) / 2
    position = target + np.linalg.norm(high - low) * np.array([0.5, 0.2, 1.1])
    camera = {"initial": {"position": position.tolist(), "target": target.tolist(), "fov": FIELD_OF_VIEW}}
    settings = json.loads((directory / "settings.json").read_text())
    (directory / "settings.json").write_text(json.dumps(settings | {"cameras": [camera]}))


def take_screenshot(browser, directory, content):
    def serve_file(route):
        path = directory / urlsplit(route.request.url).path.lstrip("/")
        return route.fulfill(path=path) if route.request.url.startswith(ORIGIN) and path.is_file() else route.abort()

    with browser.new_page(viewport={"width": IMAGE_SIZE, "height": IMAGE_SIZE}) as page:
        page.set_default_timeout(300_000)
        page.route("http*://**/*", serve_file)
        page.add_init_script("window.firstFrame = () => { window.isLoaded = true; }")
        page_name = "engine.html" if content.endswith(".glb") else "viewer.html"
        page.goto(f"{ORIGIN}{page_name}?content={content}&webgl&noui&noanim&debug&fullload")
        page.wait_for_function("Boolean(window.isLoaded && window.app)", polling=500)
        page.add_style_tag(content="body * { visibility: hidden } canvas { visibility: visible }")
        page.evaluate(RENDER_FRAMES_SCRIPT)
        return np.asarray(Image.open(io.BytesIO(page.screenshot())).convert("RGB"))


def compute_psnr(reference, image):
    """Return the PSNR over the pixels that are not background in either image."""
    is_covered = np.maximum(reference, image).max(axis=2) > 8
    assert is_covered.mean() > 0.02, f"foreground covers {is_covered.mean():.1%} of the image, expected more than 2%"
    return float(-10 * np.log10(np.mean(np.square((reference[is_covered] - image[is_covered].astype(float)) / 255))))
