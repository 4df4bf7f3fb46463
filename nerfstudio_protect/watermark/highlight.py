"""Recoloring of a scene to show which Gaussians belong to each match."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

import numpy as np

from nerfstudio_protect.splats.scene import Splats, colors_to_sh_dc
from nerfstudio_protect.watermark.matches import Match

PALETTE = np.array(
    [(1, 0.1, 0.1), (0.1, 0.45, 1), (0.1, 0.8, 0.2), (1, 0.7, 0), (0.8, 0.2, 1), (0, 0.85, 0.85)], np.float32
)
"""Red, blue, green, amber, violet and cyan."""


def highlight_matches(splats: Splats, matches: Sequence[Match]) -> Splats:
    """Color each match from `PALETTE` and the other Gaussians gray, modulated by their original brightness.

    Args:
        splats: The scene that was searched.
        matches: Matches in `splats`.

    Returns:
        The same rows at SH degree 0.
    """
    brightness = np.nan_to_num(splats.colors).clip(0, 1).mean(axis=1, keepdims=True)
    colors = np.repeat(0.25 + 0.6 * brightness, 3, axis=1)
    for match, color in zip(matches, cycle(PALETTE)):
        colors[match.rows] = color * (0.5 + 0.5 * brightness[match.rows])
    return replace(splats.drop_sh_rest(), sh_dc=colors_to_sh_dc(colors), source=None)
