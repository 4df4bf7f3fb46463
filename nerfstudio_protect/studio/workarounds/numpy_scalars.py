"""Checkpoints under `torch.load(weights_only=True)`.

Upstream: engine/trainer.py:474 saves learning rates as NumPy scalars, which utils/eval_utils.py:62 then cannot load.
"""

from typing import Any

import numpy as np
import torch


def allow_numpy_scalars() -> None:
    """Add floating-point scalars, as NumPy 1 and NumPy 2 pickle them, to torch's safe globals."""
    constructor = np.float64(0).__reduce__()[0]
    aliases = [(constructor, f"numpy.{module_name}.multiarray.scalar") for module_name in ("core", "_core")]
    safe_globals: list[Any] = [*aliases, np.dtype, np.dtypes.Float64DType, np.dtypes.Float32DType]
    torch.serialization.add_safe_globals(safe_globals)
