"""The CSV of splat-transform: a row of PLY property names, followed by one row of numbers per Gaussian."""

import io
from itertools import chain, islice

import numpy as np
from numpy.lib.recfunctions import unstructured_to_structured

from nerfstudio_protect.splats.formats.limits import MAX_HEADER_BYTES, MAX_ROWS, check_row_count
from nerfstudio_protect.splats.formats.ply_layout import find_layout
from nerfstudio_protect.splats.formats.stored_file import StoredFile
from nerfstudio_protect.splats.scene import Splats


def read_scene(file: StoredFile) -> Splats:
    """Decode `file`, or raise UnreadableFileError if its columns are not those of Gaussians."""
    with io.TextIOWrapper(file.open_stream(), "utf-8-sig") as text:
        dtypes = {name.strip(): np.dtype(np.float32) for name in text.readline(MAX_HEADER_BYTES).split(",")}
        layout = find_layout(dtypes)
        first_row = text.readline()
        check_row_count(len(first_row.strip()))
        values = np.loadtxt(islice(chain([first_row], text), MAX_ROWS + 1), np.float32, None, ",", ndmin=2)
    check_row_count(len(values))
    return layout.decode_rows(unstructured_to_structured(values, np.dtype(list(dtypes.items()))))
