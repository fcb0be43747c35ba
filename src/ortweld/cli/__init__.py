"""The command line. docs/reference.md is its manual."""

import logging
import signal

from ortweld.cli.commands import app


def main() -> None:
    # These log the model's own text, unescaped.
    for library in ("onnx_ir", "onnxscript"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    # So that a job that is told to stop removes its half-written files too.
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) != signal.SIG_IGN:  # as under nohup
            signal.signal(stop, signal.default_int_handler)
    app(prog_name="ortweld")
