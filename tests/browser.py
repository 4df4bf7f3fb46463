"""Viewers on 127.0.0.1, controlled through the Chromium on PATH."""

import io
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

TIMEOUT_SECONDS = 240
FRAME_SIZE = 64
"""The longer side of a viewer's final frames after `ViewerClient.reduce_resolution`."""


def wait_until(condition, description):
    """Return the first truthy result of `condition()`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.3)
    return value


@dataclass
class RunningViewer:
    url: str
    log_path: Path


@contextmanager
def start_viewer(config_path, directory):
    """Run ns-viewer in `directory`, with lossless frames and its output redirected to a file there."""
    with socket.socket() as temp_socket:
        temp_socket.bind(("127.0.0.1", 0))
        port = temp_socket.getsockname()[1]
    log_path = directory / "viewer-output.txt"
    command = [sys.executable, "-u", "-m", "nerfstudio.scripts.viewer.run_viewer", "--load-config", str(config_path)]
    command += ["--viewer.websocket-host", "127.0.0.1", "--viewer.websocket-port", str(port)]
    command += ["--viewer.image-format", "png"]
    with log_path.open("w") as log, subprocess.Popen(command, cwd=directory, stdout=log, stderr=log) as process:

        def is_ready():
            assert process.poll() is None, log_path.read_text()
            return "disabled local writer" in log_path.read_text()  # The last line that ns-viewer prints at startup.

        try:
            wait_until(is_ready, "the viewer to start")
            yield RunningViewer(f"http://127.0.0.1:{port}", log_path)
        finally:
            process.kill()


@contextmanager
def launch_chromium():
    """Yield a headless browser, or skip the test if none is installed."""
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None:
        pytest.skip("Chromium is not on PATH")
    flags = ["--use-angle=swiftshader", "--enable-unsafe-swiftshader", "--no-proxy-server"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=flags)


def open_page(browser, url, on_message=None):
    """Open `url` in a new profile that blocks other addresses. `on_message` receives incoming websocket frames."""
    page = browser.new_context(viewport={"width": 900, "height": 600}).new_page()
    page.set_default_timeout(TIMEOUT_SECONDS * 1000)
    page.route(lambda address: address.startswith("http") and not address.startswith(url), lambda route: route.abort())
    # At the default frame rate, software WebGL would occupy every core.
    page.add_init_script(
        "window.requestAnimationFrame = draw => setTimeout(() => draw(performance.now()), 250);"
        "window.cancelAnimationFrame = clearTimeout;"
    )
    if on_message is not None:
        page.on("websocket", lambda connection: connection.on("framereceived", on_message))
    page.goto(url)
    return page


def capture_viewport(page):
    """Return the region of `page` that shows the scene, as 8-bit RGB."""
    return _decode_image(page.screenshot(clip={"x": 60, "y": 120, "width": 440, "height": 400}))


class ViewerClient:
    """A page of a viewer, and everything that the server has sent to it."""

    def __init__(self, browser, url):
        self.frames, self.thumbnails, self.received_bytes = [], [], b""
        self.page = open_page(browser, url, self._record_messages)

    def find_input(self, label):
        return self.page.locator(f"xpath=//label[.='{label}']/following::input[1]")

    def select_option(self, label, option):
        self.page.get_by_label(label, exact=True).first.click()
        self.page.get_by_role("option", name=option, exact=True).click()

    def reduce_resolution(self):
        """Set "Max res", which all clients share."""
        self.page.locator('input[value="512"]:visible').first.fill(str(FRAME_SIZE))

    def wait_for_frame(self, condition=lambda frame: True):
        """Return the latest frame if it is final and satisfies `condition`, or else the next one that does."""

        def find_frames():
            self.page.wait_for_timeout(100)
            return [frame for frame in self.frames[start:] if max(frame.shape) == FRAME_SIZE and condition(frame)]

        start = max(0, len(self.frames) - 1)
        return wait_until(find_frames, "a frame")[-1]

    def generate_command(self):
        """Click the first "Generate Command" of the open tab, and return the command that the dialog shows."""
        self.page.get_by_role("button", name="Generate Command").first.click()
        command = self.page.get_by_text("--load-config").first.inner_text()
        self.page.get_by_role("button", name="Close", exact=True).click()
        return command

    def _record_messages(self, data):
        self.received_bytes += data
        for message in msgspec.msgpack.decode(data):
            if message["type"] == "BackgroundImageMessage":
                self.frames.append(_decode_image(message["rgb_bytes"]))
            elif message["type"] == "CameraFrustumMessage" and message["image_binary"]:
                self.thumbnails.append(_decode_image(message["image_binary"]))


def _decode_image(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
