# Sourced by the scripts here: makes .venv, and installs Gaia in it with what this machine's devices need.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${GAIA_VENV:-$root/.venv}

device_extra() {
    if nvidia-smi -L 2>/dev/null | grep -q GPU; then
        echo cuda
    elif compgen -G "${OCL_ICD_VENDORS:-/etc/OpenCL/vendors}/*.icd" >/dev/null || [[ $(uname) == Darwin ]]; then
        echo opencl
    else
        echo cpu
    fi
}

# Prints the interpreter for .venv: $PYTHON, else the version in .python-version, else python3. The candidates run outside
# the checkout too, since pyenv refuses to run python3 in it unless that version is installed.
find_python() {
    local candidate directory
    for candidate in "${PYTHON:-python$(<"$root/.python-version")}" "${PYTHON:-python3}"; do
        for directory in "$PWD" /; do
            (cd "$directory" && "$candidate" -c 'import sys; assert sys.version_info >= (3, 12); print(sys.executable)') \
                2>/dev/null && return
        done
    done
    echo "Gaia needs Python 3.12 or later: set PYTHON to one." >&2
    return 1
}

# install_gaia [EXTRA]: does nothing if these extras of the same pyproject.toml are there already.
install_gaia() {
    local python extras record
    extras=$(device_extra)${1:+,$1}
    record=$venv/.extras-$(cksum <"$root/pyproject.toml" | cut -d' ' -f1)
    if [[ ! -e $record ]] || grep -qvxFf "$record" <<<"${extras//,/$'\n'}"; then
        python=$(find_python)
        echo "Installing gaia-compiler[$extras] in $venv"
        if [[ $extras == cpu* ]]; then
            echo "No OpenCL driver is present, so this brings Intel's, which is proprietary and takes 900 MB."
        fi
        [[ -x $venv/bin/pip ]] || "$python" -m venv "$venv"
        "$venv/bin/pip" install --quiet --disable-pip-version-check --editable "${root}[$extras]"
        echo "${extras//,/$'\n'}" >>"$record"
    fi
    export PATH=$venv/bin:$PATH
    cd "$root"
}
