"""Removal of the owner's data from what the viewer sends to its clients, none of which is authenticated.

Upstream: viewer/viewer.py:451 sends the training images, and line 283 all Gaussian centers; viewer/export_panel.py:126
and viewer/render_panel.py:1143 show the paths of the run and the dataset; viewer/render_panel.py:1133 writes to a path
that a client chooses.
"""

import logging
import re
from typing import Any

import torch
import viser
from nerfstudio.data.datasets.base_dataset import InputDataset
from nerfstudio.viewer.viewer import Viewer

from nerfstudio_protect.aegis.rays import PLACEHOLDER_GRAY
from nerfstudio_protect.studio.runs import CONFIG_NAME

logger = logging.getLogger(__name__)

REDACTION_NOTICE = "The terminal that started the viewer shows this command with its paths."


class _ThumbnailDataset(InputDataset):
    """The cameras of `dataset`, each with a gray image."""

    def __init__(self, dataset: InputDataset) -> None:
        vars(self).update(vars(dataset))

    def __getitem__(self, image_idx: int) -> dict[str, Any]:
        return {"image": torch.full((1, 1, 3), PLACEHOLDER_GRAY)}


class _FileNameInput(viser.GuiInputHandle[str]):
    """A text input whose value has no directory separator."""

    @property
    def value(self) -> str:
        return re.sub(r"[/\\:]", "_", str(self._impl.value))

    @value.setter
    def value(self, value: Any) -> None:
        viser.GuiInputHandle.value.fset(self, value)  # type: ignore[attr-defined]


def redact_viewer(viewer: Viewer) -> None:
    """Hide images, paths and Gaussian centers from the clients, and confine their writes to `camera_paths`."""
    server, init_scene = viewer.viser_server, viewer.init_scene

    def init_scene_without_images(train_dataset: InputDataset, **options: Any) -> None:
        init_scene(_ThumbnailDataset(train_dataset), **options)

    viewer.init_scene = init_scene_without_images  # type: ignore[method-assign, assignment]
    server.on_client_connect(lambda client: _redact_commands(viewer, client))
    for handle in server.gui._gui_input_handle_from_id.values():
        if handle._impl.label == "Render name":
            handle.__class__ = _FileNameInput

    add_point_cloud = server.scene.add_point_cloud

    def add_public_point_cloud(name: str, *arguments: Any, **options: Any) -> Any:
        return None if name == "/gaussian_splatting_initial_points" else add_point_cloud(name, *arguments, **options)

    server.scene.add_point_cloud = add_public_point_cloud  # type: ignore[method-assign]


def _redact_commands(viewer: Viewer, client: viser.ClientHandle) -> None:
    """Replace the paths in the commands that the Render and Export tabs show to `client`, and log the originals."""
    add_markdown = client.gui.add_markdown
    replacements = {
        f"--load-config {viewer.log_filename.parent / CONFIG_NAME}": "--load-config CONFIG",
        f"--camera-path-filename {viewer.datapath.absolute()}": "--camera-path-filename DATA",
        f"--output-path renders/{viewer.datapath.name}/": "--output-path renders/",
    }

    def add_redacted_markdown(content: str, *arguments: Any, **options: Any) -> Any:
        if command := re.search(r"^ns-(render|export) .*", content, re.MULTILINE):
            logger.info("Command from the viewer: %s", command[0])
            for text, replacement in replacements.items():
                content = content.replace(text, replacement)
            content += f"\n\n{REDACTION_NOTICE}"
        return add_markdown(content, *arguments, **options)

    client.gui.add_markdown = add_redacted_markdown  # type: ignore[method-assign]
