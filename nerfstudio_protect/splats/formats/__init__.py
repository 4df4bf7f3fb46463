"""Reading and writing of splat files. Names are exported lazily, so that `registry` can be imported without NumPy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nerfstudio_protect.splats.formats.conversion import *  # noqa: F403
    from nerfstudio_protect.splats.formats.reading import *  # noqa: F403
    from nerfstudio_protect.splats.formats.writing import *  # noqa: F403

_EXPORTS = {
    "conversion": ("arranged_for", "check_conversion", "check_copy"),
    "reading": ("estimate_working_memory", "is_scene", "read_splats", "splat_files", "stored_files"),
    "writing": ("check_writable", "get_copy_name", "get_output_suffix", "resolve_output_path", "write_splats"),
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
