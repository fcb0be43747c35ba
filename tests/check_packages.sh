#!/usr/bin/env bash
# Installs ortweld as users get it, outside the checkout, and runs the main job with each install.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
cp "$checkout/models/gcn_dynamo.onnx" gcn.onnx
# The same build as the Makefile's, so that a compiler cache can serve it.
settings=(--config-settings=cmake.define.ORTWELD_WERROR=ON --config-settings=build-dir=build/dev)
export TMPDIR=$scratch CCACHE_BASEDIR=$scratch

python -m build --sdist --outdir dist "$checkout" >/dev/null
python -m pip wheel --quiet --no-deps --wheel-dir dist "${settings[@]}" dist/*.tar.gz
python -m venv user
pip() { user/bin/pip --quiet --disable-pip-version-check "$@"; }

main_job() {
  user/bin/ortweld rewrite gcn.onnx -o welded.onnx --verify >/dev/null
  user/bin/python - <<'PYTHON'
import numpy, onnxruntime, ortweld
feed = {"x": numpy.ones((3, 64), "f"), "edge_index": numpy.array([[0, 1], [1, 2]])}
session = ortweld.InferenceSession("gcn.onnx")
assert session.report.counts()["message-passing"] == 3
stock = onnxruntime.InferenceSession("gcn.onnx", providers=["CPUExecutionProvider"])
numpy.testing.assert_allclose(session.run(None, feed), stock.run(None, feed), atol=1e-5)
try:  # only ortweld's kernels word this error so
    session.run(None, feed | {"edge_index": numpy.array([[0], [3]])})
    raise SystemExit("a bad index passed")
except onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument as error:
    assert "index 3 is out of range [-3, 2]" in str(error), error
print("the main job ran on onnxruntime", onnxruntime.__version__, onnxruntime.get_device())
PYTHON
}

echo "The wheel built from the sdist, with no ONNX Runtime"
pip install dist/*.whl
user/bin/ortweld rewrite gcn.onnx -o welded.onnx >/dev/null
if user/bin/ortweld verify gcn.onnx welded.onnx 2>message; then exit 1; fi
grep "pip install onnxruntime" message

pip install "onnxruntime==1.30.*"
main_job
pip uninstall --yes onnxruntime
pip install onnxruntime-gpu
main_job

echo "From a git URL, without CUDA kernels"
ORTWELD_CUDA=OFF pip install --force-reinstall --no-deps "${settings[@]}" "git+file://$checkout"
main_job
if user/bin/ortweld verify gcn.onnx welded.onnx --target cuda 2>message; then exit 1; fi
grep "no CUDA kernels" message
