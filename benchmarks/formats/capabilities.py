"""The documentation's table of formats, generated from the registry.

python -m benchmarks.formats.capabilities
"""

from benchmarks.common import format_table
from nerfstudio_protect.splats.formats.registry import FORMATS


def format_capability_table():
    rows = []
    for entry in FORMATS:
        names = ", ".join(f"`{name}`" for name in (entry.suffix, entry.index_name) if name) or "any"
        flags = entry.lossy, entry.stores_antialiasing, entry.stores_2dgs, entry.max_opacity > 1
        capabilities = [entry.max_sh_degree, *("yes" if flag else "no" for flag in flags)]
        rows.append([entry.name, names, *(["yes", *capabilities] if entry.writer else ["no", *[""] * 5])])
    header = [
        "Format",
        "Name",
        "Written",
        "SH degree",
        "Quantized",
        "Antialiasing flag",
        "2DGS flag",
        "Opacity above 1",
    ]
    return format_table(header, rows)


if __name__ == "__main__":
    print(format_capability_table())
