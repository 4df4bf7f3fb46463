"""The config.yml of a release, which opens from any directory and without this plugin. This is a stored format.

Upstream: utils/eval_utils.py:90 resolves a config's paths from the working directory, and loads a checkpoint of the
other hash-grid implementation without an error. Only YAML tags can change that on a machine without this plugin.
"""

from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import yaml
from nerfstudio.field_components.encodings import HashEncoding
from torch import nn

from nerfstudio_protect.studio.workarounds.tinycudann import uses_tinycudann

CAMERA_DIRECTORY_YAML = """
!!python/object/apply:pathlib.Path
- !!python/object/apply:max
  kwds: {key: !!python/name:os.path.isdir ''}
  args:
  - !!python/object/apply:map
    - !!python/object/apply:getattr ['{}/CAMERA_DIRECTORY', format]
    - !!python/object/apply:itertools.chain
      - [.]
      - !!python/object/apply:map
        - !!python/name:os.path.dirname ''
        - !!python/object/apply:map
          - !!python/name:os.path.abspath ''
          - !!python/object/apply:map
            - !!python/name:str ''
            - !!python/object/apply:map
              - !!python/object/apply:operator.methodcaller [get, config_path]
              - !!python/object/apply:map
                - !!python/object/apply:operator.attrgetter [f_locals]
                - !!python/object/apply:next
                  - !!python/object/apply:map
                    - !!python/name:dict ''
                    - !!python/object/apply:map [!!python/name:traceback.walk_stack '', [null]]
"""
"""The first existing CAMERA_DIRECTORY in the working directory, or beside the `config_path` of a calling function.

`walk_stack` is called through `map`, because PyYAML would consume a generator that a tag returns.
"""
REQUIRE_TINYCUDANN_YAML = "!!python/name:tinycudann.Encoding ''"
DISABLE_TINYCUDANN_YAML = """
- !!python/object/apply:setattr [!!python/module:nerfstudio.field_components.encodings '', TCNN_EXISTS, false]
- !!python/object/apply:setattr [!!python/module:nerfstudio.field_components.mlp '', TCNN_EXISTS, false]
"""
"""For models such as instant-ngp, whose config has no `implementation` field."""


@dataclass(eq=False)
class _RawYaml:
    text: str


class _ReleaseDumper(yaml.Dumper):
    """Writes a `_RawYaml` as the node that its text describes."""


def _represent_raw_yaml(dumper: Any, value: _RawYaml) -> yaml.Node:
    """Register the node, so that further references to `value` become aliases."""
    return dumper.represented_objects.setdefault(id(value), yaml.compose(value.text))


_ReleaseDumper.add_representer(_RawYaml, _represent_raw_yaml)


def format_release_config(config: Any, model: nn.Module, camera_directory: PurePosixPath) -> str:
    """Set the paths of `config`, and return it as YAML.

    Args:
        config: An upstream trainer config with a minimal data parser.
        model: The release's model, whose hash-grid implementation the YAML requires.
        camera_directory: The data parser's directory, as `config.method_name/NAME` relative to config.yml.
    """
    directory = _RawYaml(CAMERA_DIRECTORY_YAML.replace("CAMERA_DIRECTORY", str(camera_directory)))
    config.output_dir = config.pipeline.datamanager.dataparser.data = directory
    # With these, output_dir/experiment_name/method_name/timestamp is the directory of config.yml.
    config.experiment_name, config.timestamp = "../..", ".."
    has_hash_encoding = any(isinstance(module, HashEncoding) for module in model.modules())
    if uses_tinycudann(model.state_dict()):
        config.implementation_guard = _RawYaml(REQUIRE_TINYCUDANN_YAML)
    elif hasattr(config.pipeline.model, "implementation"):
        config.pipeline.model.implementation = "torch"
    elif has_hash_encoding:
        config.implementation_guard = _RawYaml(DISABLE_TINYCUDANN_YAML)
    return yaml.dump(config, Dumper=_ReleaseDumper)
