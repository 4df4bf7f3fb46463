"""The viewer's render threads, of which each client has one.

Upstream: viewer/render_state_machine.py:170 passes only a camera to the model, and not the client that it renders for.
"""

import threading

import viser
from nerfstudio.viewer.render_state_machine import RenderAction, RenderStateMachine
from nerfstudio.viewer.viewer import Viewer
from nerfstudio.viewer_legacy.server.render_state_machine import RenderStateMachine as LegacyRenderStateMachine


def is_viewer_thread() -> bool:
    """Return whether the current thread renders for a client of the viewer or of the legacy viewer."""
    return isinstance(threading.current_thread(), RenderStateMachine | LegacyRenderStateMachine)


def get_viewer_client_id() -> int | None:
    """Return the ID of the viewer client that the current thread renders for, or None in any other thread."""
    thread = threading.current_thread()
    return thread.client.client_id if isinstance(thread, RenderStateMachine) else None


def request_render(viewer: Viewer, client: viser.ClientHandle) -> None:
    """Render a new frame for `client` alone. `Viewer._trigger_rerender` interrupts the renders of all clients."""
    if thread := viewer.render_statemachines.get(client.client_id):
        thread.action(RenderAction("move", viewer.get_camera_state(client)))
