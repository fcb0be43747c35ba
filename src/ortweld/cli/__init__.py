"""The command line. docs/cli.md is its manual."""

import logging
import signal

from ortweld.cli.commands import app


def main() -> None:
    # These log the model's own text, unescaped.
    for library in ("onnx_ir", "onnxscript"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    # So that a job that is told to stop removes its half-written files too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    app(prog_name="ortweld")
