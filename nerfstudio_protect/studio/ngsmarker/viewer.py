"""The viewer's Mark panel. It never shows the key's path, the payload or the buyer."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch
import viser
from matplotlib import colormaps
from torch import Tensor

from nerfstudio_protect.errors import ProtectError
from nerfstudio_protect.splats.raster.types import Gaussians
from nerfstudio_protect.splats.scene import colors_to_sh_dc
from nerfstudio_protect.studio.ngsmarker.splatfacto import PortableSplatfacto
from nerfstudio_protect.studio.viewer import ClientControls
from nerfstudio_protect.watermark.formatting import format_p_value
from nerfstudio_protect.watermark.keyed.finding import find_marks
from nerfstudio_protect.watermark.keys import Key
from nerfstudio_protect.watermark.refinement.lattice_guide import compute_cell_confidence

MISSING_KEY_MESSAGE = "This run has no key, or its key cannot be read."


class MarkControls(ClientControls[tuple[Key, int] | None]):
    """Colors Gaussians by their cell confidence, and searches the crop box for the watermark.

    A client's settings are the key and the payload while its checkbox is checked.

    Args:
        model: The model that the viewer renders.
        load_key_and_payload: Returns the run's key and payload, or raises `ProtectError`.
    """

    def __init__(self, model: PortableSplatfacto, load_key_and_payload: Callable[[], tuple[Key, int]]) -> None:
        super().__init__()
        self._model, self._load_key_and_payload = model, load_key_and_payload
        self._sh_dc_by_step: dict[int, Tensor] = {}

    def apply_confidence_colors(self, gaussians: Gaussians[Tensor]) -> Gaussians[Tensor]:
        """Return `gaussians` colored from purple (0) to yellow (1), if the current thread's client enabled that."""
        if (key_and_payload := self.get_client_settings()) is None:
            return gaussians
        step = self._model.step
        if step not in self._sh_dc_by_step:
            confidence = compute_cell_confidence(self._model.copy_splats(), *key_and_payload).mean(axis=0)
            sh_dc = colors_to_sh_dc(colormaps["viridis"](confidence)[:, :3])
            self._sh_dc_by_step = {step: gaussians.sh_dc.new_tensor(sh_dc)}
        return replace(gaussians, sh_dc=self._sh_dc_by_step[step], sh_rest=gaussians.sh_rest[:, :0])

    def verify_crop_box(self) -> str:
        """Search the Gaussians in the crop box, or all of them while cropping is disabled, and format the result."""
        try:
            key, payload = self._load_key_and_payload()
        except ProtectError:
            return MISSING_KEY_MESSAGE
        with self.viewer.train_lock or nullcontext():
            splats = self._model.copy_splats()
        if self.viewer.control_panel.crop_viewport:
            is_inside = self.viewer.control_panel.crop_obb.within(torch.from_numpy(splats.means))
            splats = splats.take(np.flatnonzero(is_inside))
        matches = find_marks(splats, {key: [payload]}, blind=False) if len(splats) else []
        if not matches:
            return f"No mark found in {len(splats):,} Gaussians."
        return f"Mark found in {len(splats):,} Gaussians. {format_p_value(matches[0])}"

    def add_panel(self, client: viser.ClientHandle) -> None:
        with client.gui.add_folder("Mark", order=0):
            checkbox = client.gui.add_checkbox("Color by mark", False, hint="Yellow is marked, purple is unmarked")
            button = client.gui.add_button("Verify crop box")
            status = client.gui.add_markdown("")

        @checkbox.on_update
        def apply_checkbox(_: object) -> None:
            try:
                self.set_client_settings(client, self._load_key_and_payload() if checkbox.value else None)
            except ProtectError:
                status.content = MISSING_KEY_MESSAGE

        @button.on_click
        def show_result(_: object) -> None:
            status.content = self.verify_crop_box()
