#!/usr/bin/env bash
# Unpack qemu-user and an aarch64 Python, with what a warm engine imports, into the folder $1. The system is not changed.
# It needs Debian 12 or a relative, and `python` on the PATH must be the project's.
set -euo pipefail
root=$(realpath -m "$1")
mkdir -p "$root"/apt/{lists/partial,cache,debs} && touch "$root/apt/status"
cd "$root/apt/debs"
apt=(-qq -o Dir::State::Lists="$root/apt/lists" -o Dir::State::status="$root/apt/status" -o Dir::Cache="$root/apt/cache"
     -o APT::Architectures::=arm64 -o APT::Sandbox::User="$(id -un)")
libraries=(python3.11-minimal libpython3.11-minimal libpython3.11-stdlib libc6 libgcc-s1 libstdc++6 zlib1g libexpat1
           libssl3 libffi8 libbz2-1.0 liblzma5 libuuid1)
apt-get "${apt[@]}" update
apt-get "${apt[@]}" download qemu-user-static "${libraries[@]/%/:arm64}"
for package in *.deb; do dpkg -x "$package" "$root"; done

# The same versions as on this machine.
pinned() { python -c 'import sys, importlib.metadata as m; print(*(f"{n}=={m.version(n)}" for n in sys.argv[1:]))' "$@"; }
python -m pip install --quiet --upgrade --no-deps --no-compile --only-binary :all: --python-version 3.11 --target "$root/site" \
    --platform=manylinux_2_{34,31,28}_aarch64 --platform manylinux2014_aarch64 \
    $(pinned numpy numba llvmlite psutil platformdirs tokenizers jinja2 markupsafe tqdm llguidance jsonschema_rs gguf pyyaml ml_dtypes safetensors)
touch "$root/ready"
