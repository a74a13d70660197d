#!/bin/bash
# Runs the cpu back end's tests as an ARM processor would, under qemu on an x86 Debian. It needs no root.
# Arguments go to pytest. `make test-arm` runs this from the repository's root.
set -euo pipefail

# Holds the emulator, an ARM Python with its packages, and the compiled kernels, from one run to the next.
folder=$(realpath --canonicalize-missing "${ARM_FOLDER:-.venv-arm}")
host_python=.venv/bin/python
packages=(filelock gguf numba numpy platformdirs psutil pydantic pytest pytest-timeout regex safetensors xxhash)

# Unpacks Debian's packages of one architecture, with all that they depend on, and installs nothing.
unpack_debian() {
    local architecture=$1 apt=$folder/apt
    shift
    rm -rf "$apt" "${folder:?}/$architecture"
    mkdir -p "$apt/lists/partial" "$apt/archives/partial"
    touch "$apt/status"
    local options=(
        --quiet=2 -o "Dir::State=$apt" -o "Dir::State::status=$apt/status" -o "Dir::Cache=$apt"
        -o "APT::Architecture=$architecture" -o "APT::Architectures=$architecture"
        -o "APT::Sandbox::User=$(id --user --name)" -o Debug::NoLocking=true
    )
    apt-get "${options[@]}" update
    apt-get "${options[@]}" install --download-only --no-install-recommends "$@"
    for package in "$apt"/archives/*.deb; do
        dpkg-deb --extract "$package" "$folder/$architecture"
    done
    rm -rf "$apt"
}

if [ ! -e "$folder/unpacked" ]; then
    unpack_debian amd64 qemu-user-static
    unpack_debian arm64 python3 libstdc++6 libgomp1
    touch "$folder/unpacked"
fi
arm_python=$(realpath "$folder/arm64/usr/bin/python3")

wanted="${packages[*]} $(cksum < constraints.txt)"
if [ "$(cat "$folder/installed" 2> /dev/null)" != "$wanted" ]; then
    rm -rf "$folder/packages"
    $host_python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt \
        --target "$folder/packages" --no-compile --only-binary :all: \
        --python-version "${arm_python##*python}" \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 "${packages[@]}"
    echo "$wanted" > "$folder/installed"
fi

# Under qemu, LLVM would read the host's /proc/cpuinfo, so each processor's features are spelled out.
# Shoal finds the dot products by itself.
declare -A features=(
    [neoverse-n1]=+neon,+fp-armv8,+crc,+lse
    [cortex-a72]=+neon,+fp-armv8,+crc
)
tests=(
    tests/worker/kernels/test_conformance.py
    tests/worker/kernels/test_recurrent.py
    tests/worker/kernels/cpu/test_integer_products.py
    tests/worker/kernels/cpu/test_operations.py
    tests/arm/tiny_models.py
)

$host_python -m tests.arm.tiny_models "$folder/models"
for processor in ${ARM_PROCESSORS:-neoverse-n1 cortex-a72}; do
    if [ -z "${features[$processor]:-}" ]; then
        echo "ARM_PROCESSORS names $processor; use any of: ${!features[*]}" >&2
        exit 1
    fi
    echo "== $processor"
    # The conftest files import gRPC and torch. A first compile takes far longer than a test's usual timeout.
    NUMBA_CPU_NAME=$processor NUMBA_CPU_FEATURES=${features[$processor]} NUMBA_CACHE_DIR=$folder/kernels \
        PYTHONHOME=$folder/arm64/usr PYTHONPATH=$PWD/client:$PWD/services:$folder/packages \
        PYTHONPYCACHEPREFIX=$folder/bytecode PYTHONDONTWRITEBYTECODE= OPENBLAS_NUM_THREADS=1 \
        TINY_MODELS=$folder/models \
        "$folder/amd64/usr/bin/qemu-aarch64-static" -cpu "$processor" -L "$folder/arm64" "$arm_python" -s \
        -m pytest --noconftest -p no:cacheprovider --timeout 3600 --durations 3 \
        -W ignore::pytest.PytestConfigWarning -k "not (reference or triton)" "${tests[@]}" "$@"
done
