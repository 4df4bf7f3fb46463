"""Watermarks for Gaussian splats, and adversarial protection for NeRFs and splats.

The public functions are imported on first access, so the ones that work on files import neither torch nor nerfstudio.
"""

import importlib
from typing import TYPE_CHECKING, Any

from nerfstudio_protect.errors import ProtectError

if TYPE_CHECKING:
    from nerfstudio_protect.aegis.perturb import perturb
    from nerfstudio_protect.splats.formats import read_splats, write_splats
    from nerfstudio_protect.studio.aegis.api import audit, protect
    from nerfstudio_protect.studio.aegis.bake import bake
    from nerfstudio_protect.watermark.claims.creation import create_claim
    from nerfstudio_protect.watermark.claims.verification import ClaimVerifier
    from nerfstudio_protect.watermark.embedding import embed
    from nerfstudio_protect.watermark.keys import Key, create_key, load_key
    from nerfstudio_protect.watermark.verification import Verifier, verify

__version__ = "2.0.0"

__all__ = [
    "ClaimVerifier",
    "Key",
    "ProtectError",
    "Verifier",
    "__version__",
    "audit",
    "bake",
    "create_claim",
    "create_key",
    "embed",
    "load_key",
    "perturb",
    "protect",
    "read_splats",
    "verify",
    "write_splats",
]

_EXPORTS_BY_MODULE = {
    "aegis.perturb": ("perturb",),
    "splats.formats": ("read_splats", "write_splats"),
    "studio.aegis.api": ("audit", "protect"),
    "studio.aegis.bake": ("bake",),
    "watermark.claims.creation": ("create_claim",),
    "watermark.claims.verification": ("ClaimVerifier",),
    "watermark.embedding": ("embed",),
    "watermark.keys": ("Key", "create_key", "load_key"),
    "watermark.verification": ("Verifier", "verify"),
}


def __getattr__(name: str) -> Any:
    for module_name, exports in _EXPORTS_BY_MODULE.items():
        if name in exports:
            return getattr(importlib.import_module(f"{__name__}.{module_name}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
