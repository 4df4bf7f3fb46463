import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nerfstudio_protect.splats.formats import read_splats, safe_pickle
from tests.formats.scenes import (
    assert_equal,
    assert_unreadable,
    generate_scene,
    read_members,
    write_zip,
)
from tests.formats.writers import (
    create_parameters,
    write_checkpoint,
)


@pytest.mark.parametrize("prefix", ["_model.gauss_params.", "_model.module.gauss_params.", "_model."])
@pytest.mark.parametrize("protocol", [2, 4])
def test_checkpoint_parameters_are_decoded(prefix, protocol, tmp_path):
    splats = generate_scene(degree=3)
    assert_equal(
        read_splats(write_checkpoint(tmp_path / "step-9.ckpt", create_parameters(splats), prefix, protocol)), splats
    )


def test_degree_zero_stores_color_logits(tmp_path):
    parameters = create_parameters(generate_scene(degree=0))
    splats = read_splats(write_checkpoint(tmp_path / "a.ckpt", parameters))
    np.testing.assert_allclose(splats.colors, parameters["features_dc"].sigmoid(), atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_float_dtypes_are_converted(dtype, tmp_path):
    parameters = {name: tensor.detach().to(dtype) for name, tensor in create_parameters(generate_scene()).items()}
    np.testing.assert_array_equal(
        read_splats(write_checkpoint(tmp_path / "a.ckpt", parameters)).quats, parameters["quats"].float()
    )


def test_pickled_callables_are_not_imported_or_called(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "executed",)

    path = write_checkpoint(tmp_path / "a.ckpt", create_parameters(generate_scene()), payload=Payload())
    code = "import sys; from nerfstudio_protect import read_splats; read_splats(sys.argv[1]); print(*sys.modules)"
    loaded_modules = subprocess.run(
        [sys.executable, "-c", code, path], capture_output=True, text=True, check=True
    ).stdout
    assert not {"torch", "nerfstudio"} & set(loaded_modules.split())
    assert not (tmp_path / "executed").exists()


def test_non_splatfacto_checkpoints_are_rejected(tmp_path):
    path, parameters = tmp_path / "a.ckpt", create_parameters(generate_scene())
    assert_unreadable(write_checkpoint(path, {"field.weight": torch.ones(3)}), "not a splatfacto checkpoint")
    assert_unreadable(write_checkpoint(path, parameters, pipeline=None), "not a nerfstudio checkpoint")
    assert_unreadable(write_checkpoint(path, parameters | {"quats": torch.ones(5, 4)}), "shapes")
    assert_unreadable(write_checkpoint(path, parameters | {"quats": "text"}), "quats is not a floating-point tensor")
    expanded_parameters = {
        name: tensor[:1].detach().expand(10**7, *tensor.shape[1:]) for name, tensor in parameters.items()
    }
    assert_unreadable(write_checkpoint(path, expanded_parameters), "truncated: shape .10000000")


@pytest.mark.parametrize(
    "data",
    [b"Nr\xff\xff\xff\x7f.", b"}N" + b"\x85" * 100_000 + b"Ns.", b"}Nq\x00" + b"h\x00\x86q\x00" * 80 + b"Ns."],
    ids=["large memo index", "deeply nested key", "key that doubles 80 times"],
)
def test_resource_exhausting_pickles_are_rejected(data, tmp_path):
    assert_unreadable(write_zip(tmp_path / "a.ckpt", {"a/data.pkl": data}), "not a nerfstudio checkpoint")


def test_tensor_outside_its_storage_is_rejected(tmp_path):
    files = read_members(write_checkpoint(tmp_path / "a.ckpt", create_parameters(generate_scene())))
    assert_unreadable(write_zip(tmp_path / "b.ckpt", files | {"a/data/4": files["a/data/4"][:-4]}), "corrupt")


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
        lambda child: st.lists(child, max_size=4) | st.dictionaries(st.text(max_size=3), child, max_size=4),
    ),
    st.integers(2, 5),
)
def test_parser_matches_pickle_on_builtin_types(value, protocol):
    def convert_to_builtin(item):
        if isinstance(item, safe_pickle.PickleRecord):
            return {key: convert_to_builtin(child) for key, child in item.items.items()}
        return [convert_to_builtin(child) for child in item] if isinstance(item, list) else item

    assert convert_to_builtin(safe_pickle.parse_pickle(pickle.dumps(value, protocol))) == value
