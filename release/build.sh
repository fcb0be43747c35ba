#!/usr/bin/env bash
# Builds a manylinux_2_28 wheel for every Python, and an archive of its library alone.
# usage, on x86-64 Linux with micromamba: release/build.sh x86_64|aarch64 FOLDER
set -euo pipefail
machine=$1
dist=$(realpath --canonicalize-missing "$2")
cd "$(dirname "$0")/.."
toolchain=$PWD/build/toolchain-$machine

case $machine in
  x86_64)
    # With CUDA 12.8 the library runs on the drivers of both CUDA 12 and 13.
    packages=(gxx_linux-64=12 sysroot_linux-64=2.28 cuda-nvcc-impl=12.8)
    export ORTWELD_CUDA=ON CUDACXX=$toolchain/bin/nvcc
    ;;
  aarch64)
    packages=(gxx_linux-aarch64=14 sysroot_linux-aarch64=2.28)
    export ORTWELD_CUDA=OFF CMAKE_ARGS="-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64"
    ;;
  *)
    echo "unknown machine '$machine': choose from x86_64, aarch64" >&2
    exit 2
    ;;
esac
if [[ ! -x $toolchain/tools/bin/auditwheel ]]; then
  micromamba create --yes --quiet -c conda-forge -p "$toolchain" "${packages[@]}"
  python3 -m venv "$toolchain/tools"
  "$toolchain/tools/bin/pip" install --quiet --disable-pip-version-check auditwheel patchelf wheel
fi

export PATH=$toolchain/tools/bin:$PATH
export CXX=$toolchain/bin/$machine-conda-linux-gnu-g++
export CUDAHOSTCXX=$CXX
# The oldest systems that the wheel is for have no libstdc++ with C++20.
export LDFLAGS=-static-libstdc++

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
python -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir "$scratch/built" \
  --config-settings=build-dir="build/wheel-$machine" .
python -m wheel tags --remove --platform-tag "manylinux_2_28_$machine" "$scratch"/built/*.whl
python -m wheel unpack --dest "$scratch" "$scratch"/built/*.whl >/dev/null
tree=$(echo "$scratch"/ortweld-*)
# conda-forge's compilers have a library look for others in their own folder.
patchelf --remove-rpath "$tree/ortweld/libortweld.so"
python -m wheel pack --dest-dir "$scratch" "$tree" >/dev/null
# Not `auditwheel repair`, which takes a target for its own machine only.
auditwheel show "$scratch"/*.whl | tr '\n' ' ' |
  grep -E --only-matching "following platform tag: +\"manylinux_2_(17|2[0-8])_$machine\""
mkdir -p "$dist"
mv "$scratch"/*.whl "$dist"

name=lib$(basename "$tree")-linux-$machine
mkdir "$scratch/$name"
cp "$tree/ortweld/libortweld.so" docs/deployment.md "$scratch/$name"
tar --create --gzip --owner=0 --group=0 --file "$dist/$name.tar.gz" --directory "$scratch" "$name"
