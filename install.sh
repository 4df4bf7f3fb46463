#!/bin/sh
# Create .venv with the Python of .python-version, and install the tested library versions and this package into it.
# Arguments replace "." in the install command, for example: sh install.sh -e ".[test]"
set -eu
cd "$(dirname "$0")"
[ "$#" -gt 0 ] || set -- .

# uv finds or downloads that Python, so the python3 on PATH may be any version.
python3 -m venv .uv
.uv/bin/pip install --quiet uv
.uv/bin/uv venv --quiet --allow-existing .venv
.uv/bin/uv pip install --quiet --python .venv --compile-bytecode --constraints constraints.txt "$@"
