"""ns-viewer on a protected run, with an owner and a guest in separate browser profiles."""

import re

import numpy as np

from nerfstudio_protect.utils.metrics import compute_psnr
from tests.browser import ViewerClient, capture_viewport, launch_chromium, start_viewer, wait_until


def compute_brightness(frame):
    """Return the mean of the center of the ball, which the protection against the toy target brightens."""
    height, width = frame.shape[:2]
    return frame[height * 2 // 5 : height * 3 // 5, width * 2 // 5 : width * 3 // 5].mean()


def test_guest_sees_only_the_protected_scene_and_cannot_change_the_owners_view(protected_run, tmp_path):
    with start_viewer(protected_run, tmp_path) as viewer, launch_chromium() as browser:
        owner = ViewerClient(browser, viewer.url)
        owner.reduce_resolution()
        guest = ViewerClient(browser, viewer.url)
        guest.find_input("Owner code").fill("0123456789abcdef")
        owner_checkbox, guest_checkbox = (
            client.page.get_by_label("Protected", exact=True) for client in (owner, guest)
        )
        assert owner_checkbox.is_checked()

        owner.find_input("Owner code").fill(re.search(r"Owner code: (\w+)", viewer.log_path.read_text())[1])
        threshold = compute_brightness(owner.wait_for_frame()) - 5
        owner_checkbox.uncheck()
        owner_frames = [owner.wait_for_frame(lambda frame: compute_brightness(frame) < threshold)]
        wait_until(lambda: compute_brightness(capture_viewport(owner.page)) < threshold, "the page to be updated")

        def is_new_view(frame):
            return all(compute_psnr(frame, other) < 30 for other in owner_frames)

        for view_name in ("sensitivity", "perturbation"):
            owner.select_option("Owner's view", view_name)
            owner_frames.append(owner.wait_for_frame(is_new_view))

        guest.page.get_by_label("Composite depth").uncheck()  # A shared control, which renders every client's frame.
        guest_frame_count = len(guest.frames)
        guest_frame = guest.wait_for_frame(lambda _: len(guest.frames) > guest_frame_count)
        assert min(map(compute_brightness, guest.frames)) > threshold
        assert guest_checkbox.is_checked()
        assert guest_checkbox.is_disabled()
        assert len(guest.thumbnails) == 8
        assert all(np.ptp(thumbnail) == 0 for thumbnail in guest.thumbnails)

        guest.select_option("Output type", "depth")
        guest.wait_for_frame(lambda frame: compute_psnr(frame, guest_frame) < 20)
        owner.select_option("Owner's view", "sensitivity")
        assert owner.wait_for_frame(lambda frame: compute_psnr(frame, owner_frames[1]) > 40).any()
        assert owner.page.get_by_label("Output type").first.input_value() == "rgb"

        guest.page.get_by_role("tab", name="Export").click()
        assert "--load-config CONFIG " in guest.generate_command()
        assert protected_run.parent.name.encode() not in guest.received_bytes
        assert f"--load-config {protected_run}" in viewer.log_path.read_text()
