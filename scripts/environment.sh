# shellcheck shell=bash
# Sourced by scripts/demo, scripts/test and .ci/run, from the root of the checkout.

# use_venv FILE: put .venv on the PATH, with the project and the versions pinned in requirements/FILE.
use_venv() {
    if [ ! -x .venv/bin/pip ]; then
        local python=${PYTHON:-$(command -v python3.11 || command -v python3)}
        if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
            echo "The pinned versions need Python 3.11 or newer. Name one with PYTHON=/path/to/python3.11," >&2
            echo "or install into your own environment with 'pip install .' (Python 3.8 will do there)." >&2
            return 2
        fi
        "$python" -m venv .venv
    fi
    install_once .venv "$1"
    PATH="$PWD/.venv/bin:$PATH"
}

# install_once ENVIRONMENT FILE: pip runs again only when a pin, the project's metadata or its folder has changed.
install_once() {
    local stamp="$1/installed-$2" wanted
    wanted=$( (pwd && cat pyproject.toml requirements/*.txt) | cksum)
    if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
        echo "Installing requirements/$2 into $1 (once) ..." >&2
        "$1/bin/python" -m pip install --quiet --quiet --requirement "requirements/$2" --editable . >&2
        echo "$wanted" >"$stamp"
    fi
}
