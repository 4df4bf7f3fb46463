"""The Gaussians of a splatfacto checkpoint, read without torch and without executing any pickled callable."""

import math
from typing import Any

import numpy as np

from nerfstudio_protect.errors import UnreadableFileError
from nerfstudio_protect.splats.formats import safe_pickle
from nerfstudio_protect.splats.formats.archive import ExpansionBudget, list_zip_members
from nerfstudio_protect.splats.formats.limits import MAX_HEADER_BYTES, check_decoded_size
from nerfstudio_protect.splats.formats.safe_pickle import PickleRecord
from nerfstudio_protect.splats.formats.stored_file import StoredFile
from nerfstudio_protect.splats.scene import SH_COEFFICIENT_COUNTS, Splats, colors_to_sh_dc

_PARAMETER_NAMES = ("means", "scales", "quats", "opacities", "features_dc", "features_rest")
_STORAGE_DTYPES = {"FloatStorage": "<f4", "DoubleStorage": "<f8", "HalfStorage": "<f2", "BFloat16Storage": "<u2"}


def read_scene(file: StoredFile) -> Splats:
    """Decode `file`, or raise UnreadableFileError if it is not a splatfacto checkpoint."""
    members = list_zip_members(file, ExpansionBudget(file.size))
    pickle_file = next((member for member in members if member.base_name == "data.pkl"), None)
    if pickle_file is None:
        raise UnreadableFileError("the file is not a checkpoint in the zip format of torch 1.6 and later")
    tensors = _find_gaussian_tensors(safe_pickle.parse_pickle(pickle_file.read_bytes(MAX_HEADER_BYTES)))
    _check_shapes({name: tensor.shape for name, tensor in tensors.items()})
    means, scales, quats, opacities, features_dc, features_rest = (
        tensors[name].load_values(pickle_file) for name in _PARAMETER_NAMES
    )
    # At SH degree 0, splatfacto stores the logit of the color instead of the DC coefficient.
    sh_dc = features_dc if features_rest.shape[1] else colors_to_sh_dc(0.5 + 0.5 * np.tanh(0.5 * features_dc))
    return Splats(means, scales, quats, opacities[:, 0], sh_dc, features_rest)


class _TensorReference:
    """The storage key, dtype, offset, shape and strides of a pickled tensor."""

    def __init__(self, name: str, record: Any) -> None:
        match record:
            case PickleRecord("REDUCE", [PickleRecord("GLOBAL", ["torch._utils", "_rebuild_parameter"]), [data, *_]]):
                record = data
        match record:
            case PickleRecord(
                "REDUCE",
                [
                    PickleRecord("GLOBAL", ["torch._utils", "_rebuild_tensor_v2"]),
                    [
                        PickleRecord(
                            "BINPERSID", [["storage", PickleRecord("GLOBAL", ["torch", str(storage)]), str(key), *_]]
                        ),
                        int(offset),
                        list(shape),
                        list(strides),
                        *_,
                    ],
                ],
            ) if storage in _STORAGE_DTYPES and all(isinstance(n, int) and n >= 0 for n in [offset, *shape, *strides]):
                self.dtype, self.key = np.dtype(_STORAGE_DTYPES[storage]), key
                self.offset, self.shape, self.strides = offset, shape, strides
            case _:
                raise UnreadableFileError(f"the parameter {name} is not a floating-point tensor")

    def load_values(self, pickle_file: StoredFile) -> np.ndarray:
        item_size, item_count = self.dtype.itemsize, math.prod(self.shape)
        if not item_count:
            return np.empty(self.shape, np.float32)
        # The tensor may be a view of a larger storage, at most that of all SH coefficients.
        max_size = self.shape[0] * 3 * (SH_COEFFICIENT_COUNTS[-1] + 1) * item_size
        data = pickle_file.get_sibling(f"data/{self.key}").read_bytes(max_size)
        if item_count * item_size > len(data):
            raise UnreadableFileError(
                f"storage {self.key!r} is truncated: shape {self.shape} needs {item_count * item_size:,} bytes, "
                f"got {len(data):,}"
            )
        byte_strides = [stride * item_size for stride in self.strides]
        values: np.ndarray = np.ndarray(self.shape, self.dtype, data, self.offset * item_size, byte_strides)
        if self.dtype.kind == "u":
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32, copy=False)


def _find_gaussian_tensors(checkpoint: Any) -> dict[str, _TensorReference]:
    match checkpoint:
        case PickleRecord(items={"pipeline": PickleRecord(items=stored_state)}):
            # DistributedDataParallel adds "module.", and old versions of nerfstudio omit "gauss_params.".
            state = {
                key.replace("module.", "").replace("gauss_params.", ""): item for key, item in stored_state.items()
            }
        case _:
            raise UnreadableFileError("the file is not a nerfstudio checkpoint: the key 'pipeline' is missing")
    if missing_names := [name for name in _PARAMETER_NAMES if f"_model.{name}" not in state]:
        raise UnreadableFileError(
            f"the file is not a splatfacto checkpoint: missing parameters {', '.join(missing_names)}"
        )
    return {name: _TensorReference(name, state[f"_model.{name}"]) for name in _PARAMETER_NAMES}


def _check_shapes(shapes: dict[str, list[int]]) -> None:
    match [shapes[name] for name in _PARAMETER_NAMES]:
        case [[row_count, 3], [_, 2 | 3], [_, 4], [_, 1], [_, 3], [_, coefficient_count, 3]] if (
            coefficient_count in SH_COEFFICIENT_COUNTS and all(shape[0] == row_count for shape in shapes.values())
        ):
            check_decoded_size(row_count, coefficient_count)
        case _:
            raise UnreadableFileError(f"the Gaussian parameter tensors have invalid shapes: {shapes}")
