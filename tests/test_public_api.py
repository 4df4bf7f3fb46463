import ast
import inspect
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

import nerfstudio_protect
from nerfstudio_protect.cli import main

PACKAGE_DIRECTORY = Path(nerfstudio_protect.__file__).parent
FILE_API_SCRIPT = """
import io, sys
import nerfstudio_protect as api

key = api.load_key("studio.key")
api.write_splats(api.read_splats("scene.ply"), "original.spz")
api.embed("original.spz", copy := io.BytesIO(), key, "ACME", format="spz")
copy.seek(0)
print(api.verify(copy, key).attributions[0].message, sorted({"torch", "nerfstudio"} & sys.modules.keys()))
"""


def normalize_name(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def test_file_functions_accept_strings_and_file_objects_without_importing_torch(key_workspace):
    result = subprocess.run([sys.executable, "-c", FILE_API_SCRIPT], capture_output=True, text=True, check=True)
    assert result.stdout == "ACME []\n"


@pytest.mark.parametrize("name", nerfstudio_protect.__all__)
def test_exported_functions_document_their_arguments_and_errors(name):
    exported_object = getattr(nerfstudio_protect, name)
    if inspect.isfunction(exported_object):
        assert {"Args:", "Raises:"} <= set(exported_object.__doc__.split())
        assert all(
            f"{parameter}:" in exported_object.__doc__ for parameter in inspect.signature(exported_object).parameters
        )


def test_version_option_prints_the_package_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"ns-protect {nerfstudio_protect.__version__}\n"


def test_every_imported_library_is_declared():
    project = tomllib.loads((PACKAGE_DIRECTORY.parent / "pyproject.toml").read_text())["project"]
    declared_dependencies = set(
        map(normalize_name, project["dependencies"] + project["optional-dependencies"]["cluster"])
    )
    modules = set()
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf8"))):
            if isinstance(node, ast.Import):
                modules |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module.partition(".")[0])
    distributions = metadata.packages_distributions()
    libraries = modules - sys.stdlib_module_names - {"nerfstudio_protect"}
    assert [
        name for name in libraries if not declared_dependencies & set(map(normalize_name, distributions.get(name, [])))
    ] == []
