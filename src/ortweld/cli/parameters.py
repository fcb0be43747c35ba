"""The arguments and options that commands share."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from ortweld.errors import OptionError
from ortweld.rewriter.options import RULES, STRATEGIES


def _file(metavar: str, text: str) -> Any:
    # The loader has the better message for a file that cannot be read.
    return typer.Argument(metavar=metavar, help=text, readable=False, show_default=False)


def _option(name: str, text: str, metavar: str | None = None) -> Any:
    return typer.Option(name, help=text, metavar=metavar)


Source = Annotated[Path, _file("IN", "The model to read.")]
Original = Annotated[Path, _file("ORIGINAL", "The original model.")]
Rewritten = Annotated[Path, _file("REWRITTEN", "The model to compare with it.")]
# Not a Path, which would drop the slash of `-o folder/`.
Output = Annotated[str, typer.Option("--output", "-o", metavar="OUT", help="The model to write.")]
Json = Annotated[bool, _option("--json", "Print one JSON object.")]

Target = Annotated[str, _option("--target", "The provider that will run the model.", "cpu|cuda")]
Only = Annotated[list[str] | None, _option("--only", f"Run just: {', '.join(RULES)}.", "RULE")]
Skip = Annotated[list[str] | None, _option("--skip", "Do not run this rule.", "RULE")]
Deterministic = Annotated[bool, _option("--deterministic", "The same bits on every CUDA run.")]
NoIndexCheck = Annotated[
    bool, _option("--no-index-check", "On CUDA, skip a bad index and do not fail the run.")
]
Imitate = Annotated[
    list[str] | None,
    _option("--imitate", "Store a type, such as bf16, as unsigned integers.", "TYPE"),
]
Strategy = Annotated[
    str, _option("--strategy", f"For per-element conditions: {', '.join(STRATEGIES)}.", "NAME")
]
FastMath = Annotated[bool, _option("--fast-math", "Allow rewrites that can lose accuracy.")]
Dims = Annotated[
    list[str] | None, _option("--dim", "The size of a symbolic dimension.", "NAME=SIZE")
]
Pins = Annotated[list[str] | None, _option("--pin", "Make an input a constant.", "NAME=VALUE")]
Shapes = Annotated[list[str] | None, _option("--shape", "Fix an input's shape.", "NAME=1x576")]
Repair = Annotated[
    bool | None,
    _option(
        "--repair/--no-repair",
        "Proven exporter bugs are mended by default. Fail if one cannot be, or mend none.",
    ),
]
RepairNodes = Annotated[
    list[str] | None, _option("--repair-node", "Also mend this suspected node.", "NAME")
]
StandardOps = Annotated[
    bool, _option("--standard-ops", "Write no custom node: for the web, mobile and Node.")
]
Verify = Annotated[bool, _option("--verify", "Write the output only if it gives the same results.")]

RunTarget = Annotated[
    str | None,
    _option("--target", "Where to run. By default, what the model is rewritten for.", "cpu|cuda"),
]
Inputs = Annotated[
    list[str] | None,
    _option("--inputs", "Run on this .npz, .npy, .pb or folder, not on generated inputs.", "PATH"),
]
Seed = Annotated[int, typer.Option("--seed", min=0, help="For the generated inputs.")]
Tolerance = Annotated[
    float | None, _option("--tolerance", "The error allowed. By default, set by the float types.")
]
Strict = Annotated[bool, _option("--strict", "Exit with 1 on any warning.")]
AtLeast = Annotated[
    float | None, _option("--at-least", "Exit with 1 below this speed-up.", "FACTOR")
]
Seconds = Annotated[float, typer.Option("--seconds", min=0, help="How long to time each model.")]
Threads = Annotated[
    int, typer.Option("--threads", min=0, help="Intra-op threads; 0 for all cores.")
]


def parse_dims(given: list[str] | None) -> dict[str, int]:
    dims = {}
    for text in given or ():
        name, _, size = text.rpartition("=")
        if not name or not size.isdecimal() or len(size) > 18:
            raise OptionError(f"--dim takes NAME=SIZE, such as N=1000, not {text!r}")
        dims[name] = int(size)
    return dims


def parse_pins(given: list[str] | None) -> dict[str, Any]:
    pins = {}
    for text in given or ():
        name, _, value = text.rpartition("=")
        try:
            numbers = json.loads(f"[{value.lower()}]")
        except (ValueError, RecursionError):
            numbers = []
        if not name or not numbers:
            raise OptionError(
                f"--pin takes NAME=VALUE, such as sr=16000, on=true or scales=0.6,1, not {text!r}"
            )
        pins[name] = numbers[0] if len(numbers) == 1 else numbers
    return pins


def parse_shapes(given: list[str] | None) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in given or ():
        name, _, shape = text.rpartition("=")
        sizes = re.split("[xX,]", shape)
        if not name or not all(size.isdecimal() and len(size) <= 18 for size in sizes):
            raise OptionError(f"--shape takes NAME=SIZES, such as input=1x576, not {text!r}")
        shapes[name] = tuple(map(int, sizes))
    return shapes
