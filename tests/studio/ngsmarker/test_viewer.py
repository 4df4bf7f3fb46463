"""ns-viewer on a marked run, in a browser."""

import json
import re

import numpy as np
import pytest
from nerfstudio.models.splatfacto import SH2RGB

from nerfstudio_protect.studio.ngsmarker.viewer import MarkControls
from nerfstudio_protect.utils.metrics import compute_psnr
from tests.browser import ViewerClient, launch_chromium, start_viewer, wait_until


@pytest.fixture(scope="module")
def viewer(marked_run, tmp_path_factory):
    with start_viewer(marked_run.base_dir / "config.yml", tmp_path_factory.mktemp("viewer")) as viewer:
        yield viewer


@pytest.fixture(scope="module")
def client(viewer):
    with launch_chromium() as browser:
        client = ViewerClient(browser, viewer.url)
        client.reduce_resolution()
        yield client


def test_gaussians_are_green_or_yellow_only_with_the_buyers_payload(marked_run, key, monkeypatch):
    def compute_marked_fraction(message):
        controls = MarkControls(marked_run.model, None)
        monkeypatch.setattr(controls, "get_client_settings", lambda: (key, key.derive_payload(message)))
        _, green, _ = SH2RGB(controls.apply_confidence_colors(marked_run.model.get_gaussians()).sh_dc).T
        return (green > 0.5).float().mean()

    assert compute_marked_fraction("ACME") > 0.9
    assert compute_marked_fraction("Other buyer") < 0.75


def test_a_client_receives_no_training_image_and_no_gaussian_centers(client, marked_run):
    client.wait_for_frame()
    assert len(client.thumbnails) == len(marked_run.pipeline.datamanager.train_dataset)
    assert all(np.ptp(thumbnail) == 0 for thumbnail in client.thumbnails)
    assert b"PointCloudMessage" not in client.received_bytes


def test_the_panel_colors_the_mark_and_verifies_the_crop_box(client, marked_run):
    def verify_crop_box(expected_prefix):
        client.page.get_by_role("button", name="Verify crop box").click()
        return client.page.get_by_text(re.compile(f"^{expected_prefix}")).inner_text()

    client.page.get_by_role("tab", name="Control").click()
    assert f"{marked_run.model.num_points:,} Gaussians" in verify_crop_box("Mark found")
    assert b"ACME" not in client.received_bytes

    initial_frame = client.wait_for_frame()
    client.page.get_by_label("Color by mark").check()
    client.wait_for_frame(lambda frame: compute_psnr(frame, initial_frame) < 30)

    client.find_input("Enable ").check()
    client.find_input("Crop center").fill("9")
    client.page.keyboard.press("Enter")
    client.page.wait_for_timeout(1000)
    assert verify_crop_box("No mark found") == "No mark found in 0 Gaussians."


def test_a_closed_camera_path_is_saved_and_no_path_is_disclosed(client, viewer, dataset):
    page, transforms = client.page, (dataset / "transforms.json").read_bytes()
    page.get_by_role("tab", name="Render").click()
    page.get_by_label("Loop").check()
    for _ in range(2):
        keyframe_count = client.received_bytes.count(b"/render_cameras/")
        page.get_by_role("button", name="Add Keyframe").click()
        wait_until(
            lambda count=keyframe_count: (
                page.wait_for_timeout(100) or client.received_bytes.count(b"/render_cameras/") > count
            ),
            "the keyframe",
        )
    client.find_input("Render name").fill("../transforms")
    page.wait_for_timeout(500)

    assert "--load-config CONFIG --camera-path-filename DATA/camera_paths/" in client.generate_command()
    (path,) = (dataset / "camera_paths").iterdir()
    camera_path = json.loads(path.read_text())
    assert camera_path["is_cycle"]
    assert len(camera_path["camera_path"]) == camera_path["fps"] * camera_path["seconds"] > 0
    assert (dataset / "transforms.json").read_bytes() == transforms
    assert dataset.name.encode() not in client.received_bytes
    assert f"--camera-path-filename {path}" in viewer.log_path.read_text()
