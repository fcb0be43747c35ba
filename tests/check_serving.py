"""docs/serving.md runs as it is written. ORTWELD_TEST_SERVER names the folder with `mlserver`."""

import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from test_manual import ROOT, examples

import ortweld

HOST = "127.0.0.1"
FILES = ("settings.json", "model-settings.json", "layer.py")
*TEXTS, COMMAND, ON_GPU, _ = (text for _, text in examples("docs/serving.md"))
# Notes which process answers, and changes nothing else.
WITNESS = """
import os, pathlib
predict = Layer.predict
async def noted(self, request):
    pathlib.Path(f"worker.{os.getpid()}").touch()
    return await predict(self, request)
Layer.predict = noted
"""


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def request(port, path, content=None):
    with closing(http.client.HTTPConnection(HOST, port, timeout=60)) as connection:
        body = content and json.dumps(content)
        headers = {"Content-Type": "application/json"}
        connection.request("POST" if body else "GET", f"/v2/models/layer/{path}", body, headers)
        response = connection.getresponse()
        return response.status, response.read()


def infer(port, **feed):
    types = {"float32": "FP32", "int64": "INT64"}
    inputs = [
        {
            "name": name,
            "shape": x.shape,
            "datatype": types[x.dtype.name],
            "data": x.ravel().tolist(),
        }
        for name, x in feed.items()
    ]
    status, body = request(port, "infer", {"inputs": inputs})
    return status, json.loads(body)


@pytest.fixture
def folder(tmp_path, provider):
    shutil.copytree(ROOT / "models" / "guide", tmp_path, dirs_exist_ok=True)
    shutil.copy(ortweld.library_path(), tmp_path)
    ortweld.rewrite_file(tmp_path / "model.onnx", tmp_path / "model.welded.onnx", provider)
    for name, text in zip(FILES, TEXTS, strict=True):
        if provider == "cuda":
            text = re.sub(r"( +)self.session = .*\n", lambda m: textwrap.indent(ON_GPU, m[1]), text)
        (tmp_path / name).write_text(text + WITNESS * name.endswith(".py"))
    return tmp_path


@contextmanager
def serving(folder):
    ports = dict(zip(("HTTP", "GRPC", "METRICS"), free_ports(3), strict=True))
    environment = {f"MLSERVER_{kind}_PORT": str(number) for kind, number in ports.items()}
    environment["PATH"] = os.pathsep.join([os.environ["ORTWELD_TEST_SERVER"], os.defpath])
    server = subprocess.Popen(
        ["sh", "-c", COMMAND], cwd=folder, env=environment, start_new_session=True
    )
    try:
        for _ in range(600):
            assert server.poll() is None
            with suppress(ConnectionError):
                if request(ports["HTTP"], "ready")[0] == 200:
                    break
            time.sleep(0.5)
        yield ports["HTTP"]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def check_answers(port, folder, tolerance):
    sample = dict(np.load(folder / "sample.npz"))  # the clients cannot share an open file
    # Every third request names nodes that are not there.
    edges = [sample["edges"] + 20 * (k % 3 == 0) for k in range(60)]
    with ThreadPoolExecutor(6) as clients:
        answers = list(clients.map(lambda each: infer(port, x=sample["x"], edges=each), edges))
    for k, (status, answer) in enumerate(answers):
        if k % 3 == 0:
            assert status == 400 and "out of range [-20, 19]" in answer["error"]
        else:
            assert status == 200
            np.testing.assert_allclose(
                answer["outputs"][0]["data"], sample["y"].ravel(), atol=tolerance
            )


def test_two_workers_answer_good_requests_among_bad_ones(folder, provider):
    with serving(folder) as port:
        check_answers(port, folder, 1e-2 if provider == "cuda" else 1e-5)  # TF32 is on
        workers = [path.suffix[1:] for path in folder.glob("worker.*")]
        assert len(workers) == 2
        for worker in workers:
            assert "libortweld.so" in Path("/proc", worker, "maps").read_text()


@pytest.mark.parametrize("provider", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_restart_compiles_nothing(folder):
    caches = []
    for _ in range(2):
        with serving(folder) as port:
            check_answers(port, folder, 1e-2)
        files = (path for path in (folder / "kernels").rglob("*") if path.is_file())
        caches.append({path: path.stat().st_ino for path in files})
    assert caches[0] and caches[0] == caches[1]
