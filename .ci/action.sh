#!/usr/bin/env bash
# The steps of action.yml: .ci/action.sh plan|install|activate...
# It reads the inputs from INPUT_* variables, works in RUNNER_TEMP, and appends to the files that GITHUB_OUTPUT,
# GITHUB_ENV and GITHUB_PATH name.
set -euo pipefail

source_folder=$(dirname "$(dirname "$(readlink -f "$0")")")
package=${INPUT_PACKAGE-}
preload=${INPUT_PRELOAD:-false}
header_packages=(libibverbs-dev librdmacm-dev)
build_packages=(g++ cmake ninja-build libfmt-dev libcli11-dev libdeflate-dev libfabric-dev)

die() {
    local text=$*
    echo "::error title=anyverbs::${text//$'\n'/ }" >&2
    exit 1
}

# record FILE NAME VALUE
record() {
    [[ $3 != *$'\n'* ]] || die "$2 cannot be '$3', which has a line break."
    printf '%s=%s\n' "$2" "$3" >>"$1"
}

# For this step and the later ones.
set_variable() {
    record "$GITHUB_ENV" "$1" "$2"
    export "$1=$2"
}

prepend() { set_variable "$1" "$2${!1:+:${!1}}"; }

check_inputs() {
    [[ $(uname -s) == Linux ]] || die "anyverbs needs a Linux runner, and this is $(uname -s)."
    [[ ${preload,,} =~ ^(true|false)$ ]] || die "the input preload cannot be '$preload': use true or false."
    [[ -n $package ]] || return 0
    [[ $package == *.tar.gz || $package == *.whl ]] ||
        die "the input package cannot be '$package': name a .tar.gz archive or a .whl wheel made by ./dev release."
    [[ -f $package ]] || die "the input package names '$package', which is not a file. Fetch it in an earlier step."
}

# Names what is installed: the package, or the sources and the system that they are built on.
identity() {
    if [[ -n $package ]]; then
        sha256sum <"$package"
    else
        uname -m
        grep -E '^(ID|VERSION_ID)=' /etc/os-release
        (cd "$source_folder" && find .ci/action.sh CMakeLists.txt cmake include src -type f -exec sha256sum {} +) |
            LC_ALL=C sort
    fi | sha256sum | cut -c1-16
}

need() {
    if ! command -v apt-get >/dev/null; then
        echo "This needs your system's equivalents of these Debian packages: $*"
        return
    fi
    local name missing=() as_root=()
    for name; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$name" 2>/dev/null) == installed* ]] || missing+=("$name")
    done
    ((${#missing[@]})) || return 0
    if ((EUID != 0)); then
        command -v sudo >/dev/null || die "packages are missing, and there is no sudo. Install: ${missing[*]}"
        as_root=(sudo)
    fi
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}"
}

# The job's own compiler and flags are meant for its project, and are no part of the cache's key.
build_into() (
    need "${build_packages[@]}"
    unset CC CXX CFLAGS CXXFLAGS LDFLAGS DESTDIR
    cmake -S "$source_folder" -B "$1.build" -G Ninja -DCMAKE_BUILD_TYPE=Release -DBUILD_TESTING=OFF
    cmake --build "$1.build" --parallel "$(nproc)"
    cmake --install "$1.build" --prefix "$1"
    rm -rf "$1.build"
)

plan() {
    record "$GITHUB_OUTPUT" prefix "$prefix"
    record "$GITHUB_OUTPUT" cache-key "${prefix##*/}"
}

install() {
    # A project that compiles against the C++ API must find these whether or not the build came from the cache.
    [[ -n $package ]] || need "${header_packages[@]}"
    [[ ! -d $prefix ]] || return 0
    local partial=$prefix.partial
    rm -rf "$partial"
    mkdir -p "$partial"
    case $package in
        '') build_into "$partial" ;;
        *.whl)
            python3 -m pip install --quiet --no-index --no-deps --target "$partial" -- "$package" ||
                die "pip cannot install '$package'. It needs a python3 in PATH that suits the wheel and has pip."
            ;;
        *)
            tar -xzf - --no-same-owner --strip-components=1 -C "$partial" <"$package" ||
                die "'$package' cannot be unpacked. Name an archive made by ./dev release."
            ;;
    esac
    [[ -x $partial/bin/anyverbs ]] ||
        die "'$package' has no bin/anyverbs. Name a binary archive or a wheel made by ./dev release, and not the sdist."
    mv "$partial" "$prefix"
}

activate() {
    local command=$prefix/bin/anyverbs name value
    echo "$prefix/bin" >>"$GITHUB_PATH"
    if [[ $package == *.whl ]]; then
        # The native command starts sooner than the script, and works in a step that sets its own PYTHONPATH.
        command=$prefix/anyverbs/bin/anyverbs
        echo "${command%/*}" >>"$GITHUB_PATH"
        prepend PYTHONPATH "$prefix"
    else
        prepend CMAKE_PREFIX_PATH "$prefix"
        prepend PKG_CONFIG_PATH "$prefix/lib/pkgconfig"
    fi

    local settings=("ANYVERBS_FABRIC=${INPUT_FABRIC:-job-$(</proc/sys/kernel/random/uuid)}")
    [[ -z ${INPUT_NIC-} ]] || settings+=("ANYVERBS_NIC=$INPUT_NIC")
    [[ -z ${INPUT_LINK-} ]] || settings+=("ANYVERBS_LINK=$INPUT_LINK")
    value=$(env "${settings[@]}" "$command" devices 2>&1) || die "$value"
    echo "$value"
    for value in "${settings[@]}"; do set_variable "${value%%=*}" "${value#*=}"; done
    record "$GITHUB_OUTPUT" fabric "$ANYVERBS_FABRIC"

    [[ ${preload,,} == true ]] || return 0
    # The later steps get whatever `anyverbs run` changes in the environment of its program.
    "$command" run -- env -0 >"$prefix.environment"
    while IFS= read -r -d '' value; do
        name=${value%%=*}
        [[ $name =~ ^[A-Z][A-Z_]*$ && $name != SHLVL && ${!name-} != "${value#*=}" ]] || continue
        record "$GITHUB_ENV" "$name" "${value#*=}"
    done <"$prefix.environment"
    rm "$prefix.environment"
}

(($#)) || die "give one or more steps: plan, install, activate."
check_inputs
prefix=${RUNNER_TEMP:?}/anyverbs-$(identity)
for step; do
    case $step in
        plan) plan ;;
        install) install ;;
        activate) activate ;;
        *) die "there is no step '$step': use plan, install or activate." ;;
    esac
done
