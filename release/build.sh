#!/usr/bin/env bash
# Builds a manylinux_2_28 wheel for each Python, all with one library, and an archive of that alone.
# usage, on x86-64 Linux with micromamba: release/build.sh x86_64|aarch64 FOLDER [PYTHON_VERSION...]
set -euo pipefail
machine=$1
dist=$(realpath --canonicalize-missing "$2")
shift 2
cd "$(dirname "$0")/.."
toolchain=$PWD/build/toolchain-$machine

case $machine in
  x86_64)
    # With CUDA 12.8 the library runs on the drivers of both CUDA 12 and 13.
    packages=(gxx_linux-64=12 sysroot_linux-64=2.28 cuda-nvcc-impl=12.8)
    platform=linux-64
    pythons=(3.10 3.11 3.12 3.13 3.14 3.15)
    export ORTWELD_CUDA=ON CUDACXX=$toolchain/bin/nvcc
    ;;
  aarch64)
    packages=(gxx_linux-aarch64=14 sysroot_linux-aarch64=2.28)
    platform=linux-aarch64
    pythons=(3.10 3.11 3.12 3.13 3.14)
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

if [[ $# != 0 ]]; then pythons=("$@"); fi
# Only the headers are used, so these Pythons need not run here.
headers=
for version in "${pythons[@]}"; do
  prefix=$toolchain/python-$version
  if [[ ! -d $prefix/include/python$version ]]; then
    micromamba create --yes --quiet --no-deps -c conda-forge -p "$prefix" --platform "$platform" \
      "python=$version"
  fi
  headers+="${headers:+;}$prefix/include/python$version"
done

export PATH=$toolchain/tools/bin:$PATH
export CXX=$toolchain/bin/$machine-conda-linux-gnu-g++
export CUDAHOSTCXX=$CXX
# The oldest systems that the wheel is for have no libstdc++ with C++20.
export LDFLAGS=-static-libstdc++

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# One build makes the library, and the module for every Python.
python -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir "$scratch/built" \
  --config-settings=build-dir="build/wheel-$machine" \
  --config-settings=cmake.define.ORTWELD_PYTHON_HEADERS="$headers" .
python -m wheel unpack --dest "$scratch" "$scratch"/built/*.whl >/dev/null
tree=$(echo "$scratch"/ortweld-*)
# conda-forge's compilers have a library look for others in their own folder.
patchelf --remove-rpath "$tree"/ortweld/*.so
mkdir -p "$scratch/modules" "$dist"
mv "$tree"/ortweld/_native.*.so "$scratch/modules"

for version in "${pythons[@]}"; do
  digits=${version/./}
  mv "$scratch/modules/_native.cpython-$digits-$machine-linux-gnu.so" "$tree/ortweld"
  sed -i "s/^Tag: .*/Tag: cp$digits-cp$digits-manylinux_2_28_$machine/" "$tree"/*.dist-info/WHEEL
  python -m wheel pack --dest-dir "$scratch" "$tree" >/dev/null
  rm "$tree"/ortweld/_native.*.so
  # Not `auditwheel repair`, which takes a target for its own machine only.
  auditwheel show "$scratch"/*.whl | tr '\n' ' ' |
    grep -E --only-matching "following platform tag: +\"manylinux_2_(17|2[0-8])_$machine\""
  mv "$scratch"/*.whl "$dist"
done

name=lib$(basename "$tree")-linux-$machine
mkdir "$scratch/$name"
cp "$tree/ortweld/libortweld.so" docs/guide.md THIRD_PARTY_NOTICES.txt "$scratch/$name"
tar --create --gzip --owner=0 --group=0 --file "$dist/$name.tar.gz" --directory "$scratch" "$name"
