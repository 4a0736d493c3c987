# shellcheck shell=bash
# Sourced by the test and CI scripts. Installs Python, grpcurl and etcd from conda-forge into the user's cache, once,
# and puts them first on PATH. It needs no root, and no Python or conda client beforehand.

scripts_folder=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
conda_packages=(python=3.12 pip grpcurl=1.9 etcd=3.4)
tools=${XDG_CACHE_HOME:-$HOME/.cache}/flotilla/tools-$(echo "${conda_packages[*]}" | cksum | cut -d' ' -f1)

# Unpacks Debian's pip, and whatever it needs that is not installed, into the folder $1 and makes it usable.
unpack_debian_pip() {
    command -v apt-get >/dev/null || {
        echo "error: the test tools need micromamba, or Python 3 with pip; install either and run this again" >&2
        exit 1
    }
    mkdir -p "$1"/{lists,archives}/partial
    local apt=(apt-get -qq -o Debug::NoLocking=1 -o "Dir::State::Lists=$1/lists" -o "Dir::Cache=$1") package
    "${apt[@]}" update
    "${apt[@]}" install --download-only --reinstall --no-install-recommends python3-pip
    for package in "$1"/archives/*.deb; do
        dpkg-deb --extract "$package" "$1/root"
    done
    local libraries
    libraries=$1/root/usr/lib/$(uname -m)-linux-gnu:$1/root/lib/$(uname -m)-linux-gnu
    export PATH=$1/root/usr/bin:/usr/bin:$PATH PYTHONPATH=$1/root/usr/lib/python3/dist-packages
    export LD_LIBRARY_PATH=$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
}

# In a subshell, because it borrows a Python that the tests must not see.
create_without_micromamba() (
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    python3 -m pip --version >/dev/null 2>&1 || unpack_debian_pip "$scratch"
    python3 -m pip install --quiet --target "$scratch/rattler" 'py-rattler>=0.20'
    PYTHONPATH=$scratch/rattler python3 "$scripts_folder/create_environment.py" "$@"
)

# Installs PyPI packages beside the tools. It asks no registry if they are there.
install_python_packages() {
    "$tools/bin/python3" -m pip install --quiet --disable-pip-version-check --root-user-action ignore "$@"
}

# Installs the conda-forge packages after $1 into the folder $1, unless they are there.
create_environment() {
    [ ! -e "$1/complete" ] || return 0
    echo "Installing ${*:2} into $1" >&2
    rm -rf "$1"
    if command -v micromamba >/dev/null; then
        micromamba create --yes --quiet --prefix "$1" --override-channels --channel conda-forge "${@:2}"
    else
        create_without_micromamba "$@"
    fi
    touch "$1/complete"
}

# Puts conda-forge packages that only some suites need on PATH, after the tools above.
install_programs() {
    local folder
    folder=$(dirname "$tools")/programs-$(echo "$*" | cksum | cut -d' ' -f1)
    create_environment "$folder" "$@"
    export PATH=$tools/bin:$folder/bin:$PATH
}

create_environment "$tools" "${conda_packages[@]}"
export PATH=$tools/bin:$PATH
