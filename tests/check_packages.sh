#!/usr/bin/env bash
# Installs ortweld as users get it, outside the checkout, and runs the main job with each install on
# several releases of ONNX Runtime.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
cp "$checkout/models/gcn_dynamo.onnx" gcn.onnx
export TMPDIR=$scratch

pip() { user/bin/pip --quiet --disable-pip-version-check "$@"; }
# There is no compiler on its PATH.
bare() { env PATH="$scratch/user/bin" python "$@"; }
check() { bare -m pytest --quiet -p no:cacheprovider -r fE "$@"; }

# The releases lie side by side, each in a folder for PYTHONPATH. "newest" is the one installed.
main_job() {
  for release in "$@"; do
    echo "On ONNX Runtime $release"
    if [[ $release != newest && ! -d user/$release ]]; then
      pip install --no-deps --target "user/$release" "onnxruntime==$release.*"
    fi
    PYTHONPATH=$scratch/user/$release check -m "not gpu" "$checkout/tests/check_install.py" \
      "$checkout/tests/test_old_runtimes.py"
  done
}

# One architecture is enough to show that CUDA 12.8 builds.
version=$(python -c 'import sys; print(*sys.version_info[:2], sep=".")')
mapfile -t pythons < <(printf '%s\n' 3.10 "$version" | uniq)
ORTWELD_CUDA_ARCHITECTURES=90-real "$checkout/release/build.sh" x86_64 dist "${pythons[@]}"
tar --extract --file dist/libortweld-*.tar.gz
for wheel in dist/*.whl; do
  python -m zipfile --extract "$wheel" unpacked
  cmp unpacked/ortweld/libortweld.so libortweld-*/libortweld.so
  cmp unpacked/*.dist-info/licenses/THIRD_PARTY_NOTICES.txt libortweld-*/THIRD_PARTY_NOTICES.txt
done

echo "The wheel, on the oldest Python, with the oldest dependencies and NVRTC 12.8"
mapfile -t floors < <(sed -nE '/^dependencies/,/^]/s/ *"(.*)>=(.*)",/\1==\2/p' "$checkout/pyproject.toml")
micromamba create --yes --quiet -c conda-forge -p "$scratch/oldest" python=3.10
oldest/bin/python -m venv user
bare -m pip --quiet --disable-pip-version-check install --only-binary=:all: dist/*-cp310-*.whl \
  "${floors[@]}" hypothesis mpmath pytest pytest-xdist "nvidia-cuda-nvrtc-cu12==12.8.*"
main_job 1.20 1.23
PYTHONPATH=$scratch/user/1.20 check "$checkout/tests/test_manual.py" \
  "$checkout/tests/cli/test_cli.py::test_usage"
PYTHONPATH=$scratch/user/1.20 check "$checkout/tests/test_nvrtc.py" -m "not gpu"
echo "The kernels' tests on ONNX Runtime 1.20, with the archive's library"
ORTWELD_LIBRARY=$(echo "$scratch"/libortweld-*/libortweld.so) PYTHONPATH=$scratch/user/1.20 \
  check "$checkout/tests" -n auto -m "kernel and not (gpu or heavy)" \
  --ignore "$checkout/tests/test_other_tools.py"

echo "The wheel, with no ONNX Runtime"
python -m venv --clear user
pip install --only-binary=:all: dist/*-cp"${version/./}"-*.whl hypothesis pytest
user/bin/ortweld rewrite gcn.onnx -o welded.onnx >/dev/null
if user/bin/ortweld verify gcn.onnx welded.onnx 2>message; then exit 1; fi
grep "pip install onnxruntime" message
pip install onnxruntime-gpu
main_job 1.26 newest

# Built as deep below the sources as the Makefile's library, so that a compiler cache can serve it.
settings=(--config-settings=cmake.define.ORTWELD_WERROR=ON --config-settings=build-dir=build/dev
  --config-settings=cmake.define.CMAKE_UNITY_BUILD=ON)
export CCACHE_BASEDIR=$scratch

echo "From the sdist"
python -m build --sdist --outdir sdist "$checkout" >/dev/null
pip install --force-reinstall --no-deps "${settings[@]}" sdist/*.tar.gz
main_job 1.20 1.23 1.26 newest

echo "From a git URL, without CUDA kernels"
ORTWELD_CUDA=OFF pip install --force-reinstall --no-deps "${settings[@]}" "git+file://$checkout"
main_job 1.20 1.23 1.26 newest
check "$checkout/tests/test_manual.py"
if user/bin/ortweld verify gcn.onnx welded.onnx --target cuda 2>message; then exit 1; fi
grep "no CUDA kernels" message
