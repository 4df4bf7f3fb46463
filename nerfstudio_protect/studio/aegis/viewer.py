"""The viewer's Protection panel. A client unlocks it with the owner code, which the viewer logs when it starts."""

import logging
import secrets
from dataclasses import dataclass

import viser
from nerfstudio.viewer.viewer import Viewer

from nerfstudio_protect.studio.viewer import ClientControls

logger = logging.getLogger(__name__)

VIEW_NAMES = ("image", "sensitivity", "perturbation")


@dataclass(frozen=True)
class OwnerSettings:
    """The values of the panel of a client that has entered the owner code."""

    protected: bool = True
    view: str = "image"


class OwnerControls(ClientControls[OwnerSettings]):
    """The "Protected" checkbox and the choice among `VIEW_NAMES`."""

    def __init__(self) -> None:
        super().__init__()
        self._owner_code = secrets.token_hex(8)

    def get_owner_settings(self) -> OwnerSettings | None:
        """Return the owner's settings if the current thread renders for the owner's client, and None otherwise."""
        return self.get_client_settings()

    def add_panel(self, client: viser.ClientHandle) -> None:
        with client.gui.add_folder("Protection", order=0):
            protected_checkbox = client.gui.add_checkbox("Protected", True, disabled=True)
            view_dropdown = client.gui.add_dropdown("Owner's view", VIEW_NAMES, visible=False)
            code_input = client.gui.add_text("Owner code", "", hint="Printed in the terminal that started the viewer")

        def apply_settings(_: object) -> None:
            # A client can also send values for disabled controls, so the code is compared on every update.
            if secrets.compare_digest(str(code_input.value).strip().encode(), self._owner_code.encode()):
                protected_checkbox.disabled, view_dropdown.visible, code_input.visible = False, True, False
                self.set_client_settings(client, OwnerSettings(bool(protected_checkbox.value), view_dropdown.value))

        protected_checkbox.on_update(apply_settings)
        view_dropdown.on_update(apply_settings)
        code_input.on_update(apply_settings)

    def _setup(self, viewer: Viewer) -> None:
        super()._setup(viewer)
        notice = f"Owner code: {self._owner_code} (enter it in the viewer to unlock the Protected checkbox)"
        viewer.viewer_info.append(notice)
        logger.info(notice)
