"""The base class of the viewer panels of both methods."""

import viser
from nerfstudio.viewer.viewer import Viewer
from nerfstudio.viewer.viewer_elements import ViewerControl

from nerfstudio_protect.studio.workarounds.viewer_outputs import separate_output_controls
from nerfstudio_protect.studio.workarounds.viewer_redaction import redact_viewer
from nerfstudio_protect.studio.workarounds.viewer_threads import get_viewer_client_id, request_render
from nerfstudio_protect.utils.console import enable_console_logging


class ClientControls[Settings](ViewerControl):
    """A panel that each client has its own copy of. The viewer finds it among the model's attributes."""

    def __init__(self) -> None:
        self._settings_by_client: dict[int | None, Settings] = {}

    def add_panel(self, client: viser.ClientHandle) -> None:
        """Create the controls of a client that has just connected."""
        raise NotImplementedError

    def get_client_settings(self) -> Settings | None:
        """Return the settings of the client that the current thread renders for, or None if it has none."""
        return self._settings_by_client.get(get_viewer_client_id())

    def set_client_settings(self, client: viser.ClientHandle, settings: Settings) -> None:
        """Store the `settings` of `client`, and render a new frame for it."""
        self._settings_by_client[client.client_id] = settings
        request_render(self.viewer, client)

    def _setup(self, viewer: Viewer) -> None:
        super()._setup(viewer)
        enable_console_logging()
        redact_viewer(viewer)
        separate_output_controls(viewer)
        self.viser_server.on_client_connect(self.add_panel)
        self.viser_server.on_client_disconnect(self._remove_settings)

    def _remove_settings(self, client: viser.ClientHandle) -> None:
        self._settings_by_client.pop(client.client_id, None)
