# Sourced by the other scripts. `use_environment EXTRAS` enters the repository and sets $python to an interpreter
# that has the project and those extras, in a .venv that is built on first use.
# Set IPU_DYNAMO_PYTHON to use an environment of your own, as it stands.

use_environment() {
    cd "$(dirname "${BASH_SOURCE[0]}")/.."
    python=${IPU_DYNAMO_PYTHON:-$PWD/.venv/bin/python}
    local installed=.venv/installed-$1
    if [[ -n ${IPU_DYNAMO_PYTHON:-} ]] || cmp -s setup.cfg "$installed"; then
        return
    fi

    echo "Installing ipu_dynamo[$1] in .venv" >&2
    if [[ ! -x .venv/bin/pip ]]; then
        python3 -c 'import sys; sys.exit(sys.version_info < (3, 10) and "ipu_dynamo needs Python 3.10 or later.")'
        python3 -m venv .venv
    fi
    # The oldest supported torch, unless the environment has one. Modules are byte-compiled as they are imported.
    local torch=torch==2.13.0
    [[ -x .venv/bin/torchrun ]] && torch=torch
    "$python" -m pip install --quiet --no-compile "$torch" --editable ".[$1]" >&2
    cp setup.cfg "$installed"
}
