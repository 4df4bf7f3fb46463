"""A separate choice of output, colormap and split screen for each viewer client.

Upstream: viewer/render_state_machine.py:254 reads these from the one `ControlPanel` that all clients share.
"""

import copy
import functools
import threading
from collections import defaultdict
from typing import Any

from nerfstudio.viewer.control_panel import ControlPanel
from nerfstudio.viewer.render_state_machine import RenderStateMachine
from nerfstudio.viewer.viewer import Viewer

from nerfstudio_protect.studio.workarounds.viewer_threads import request_render

_OUTPUT_NAMES = ("output_render", "colormap", "invert", "normalize", "min", "max")
ELEMENT_NAMES = (
    *(f"_{name}" for name in _OUTPUT_NAMES),
    "_split",
    "_split_percentage",
    *(f"_split_{name}" for name in _OUTPUT_NAMES),
)
"""The attributes of `ControlPanel` that each client gets its own copy of."""


class _ClientPanel(threading.local):
    """Forwards attribute access to the shared panel or, in a client's render thread, to that client's copy of it."""

    def __init__(self, shared_panel: ControlPanel) -> None:
        thread = threading.current_thread()
        self._panel = _copy_panel(shared_panel, thread) if isinstance(thread, RenderStateMachine) else shared_panel
        self._output_types: dict[str, object] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._panel, name)

    def update_on_change(self, method_name: str, **output_type: object) -> None:
        """Call a method that updates a list of colormaps, unless `output_type` is the same as in the previous call."""
        if self._output_types.get(method_name) != output_type:
            self._output_types[method_name] = output_type
            getattr(self._panel, method_name)(**output_type)


def separate_output_controls(viewer: Viewer) -> None:
    """Hide the shared output controls of `viewer`, and add private ones to each client when it first renders."""
    shared_panel = viewer.control_panel
    for name in ELEMENT_NAMES:
        element = getattr(shared_panel, name)
        element.set_hidden(True)
        element.set_hidden = lambda _: None
    split_handle = shared_panel._split.gui_handle._impl
    split_handle.gui_api._container_handle_from_id[split_handle.parent_container_id].visible = False  # type: ignore[attr-defined]

    panel: Any = _ClientPanel(shared_panel)
    viewer.control_panel = panel
    for method_name in ("update_colormap_options", "update_split_colormap_options"):
        setattr(viewer, method_name, functools.partial(panel.update_on_change, method_name))


def _copy_panel(shared_panel: ControlPanel, thread: RenderStateMachine) -> ControlPanel:
    """Return a panel that shares all elements with `shared_panel`, except those in `ELEMENT_NAMES`."""
    panel: Any = copy.copy(shared_panel)
    panel.server, panel._elements_by_tag = thread.client, defaultdict(list)

    def apply_change(_: object) -> None:
        panel.update_control_panel()
        request_render(thread.viewer, thread.client)

    with thread.client.gui.add_folder("Output", order=1):
        for name in ELEMENT_NAMES:
            shared_element = getattr(shared_panel, name)
            element = copy.copy(shared_element)
            del element.set_hidden
            element.gui_handle, element.cb_hook = None, apply_change
            tags = [
                tag for tag in ("colormap", "split_colormap") if shared_element in shared_panel._elements_by_tag[tag]
            ]
            panel.add_element(element, tags)
            setattr(panel, name, element)
    panel.update_control_panel()
    return panel
