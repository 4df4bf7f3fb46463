"""Closed camera paths in the viewer's Render tab.

Upstream: viewer/render_panel.py:351 uses splines 0.3.0, whose quaternion.py:505 calls `numpy.row_stack`. NumPy 2.5
removed that alias of `vstack`.
"""

from types import SimpleNamespace

import numpy as np
from splines import quaternion


def restore_row_stack() -> None:
    """Patch `splines.quaternion` with a NumPy namespace that has `row_stack`, without changing NumPy itself."""
    quaternion._np = SimpleNamespace(**vars(np) | {"row_stack": np.vstack})
