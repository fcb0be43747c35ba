"""What `ortweld info` tells."""

import platform
from collections.abc import Mapping
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import ortweld
from ortweld.cli.terminal import say, show_table
from ortweld.customops.library import import_onnxruntime
from ortweld.errors import SetupError


def describe_installation() -> dict[str, Any]:
    """What is missing is reported, not raised: this is where people look when something is."""
    versions: dict[str, str | None] = {"ortweld": ortweld.__version__}
    versions |= {name: version(name) for name in ("onnx", "onnx-ir", "numpy")}
    versions |= {"python": platform.python_version(), "onnxruntime": None}
    library, providers, problems = None, [], []
    try:
        library = ortweld.library_path()
    except SetupError as error:
        problems.append(str(error))
    try:
        runtime = import_onnxruntime()
        versions["onnxruntime"], providers = runtime.__version__, runtime.get_available_providers()
    except SetupError as error:
        problems.append(str(error))
    return {
        "versions": versions,
        "build": asdict(ortweld.build_info()),
        "library": library,
        "providers": providers,
        "problems": problems,
    }


def show_installation(facts: Mapping[str, Any]) -> None:
    build = facts["build"]
    cuda = f"CUDA {build['cuda_version']}, for {' '.join(build['cuda_architectures'])}"
    rows = [
        *((name, number or "missing") for name, number in facts["versions"].items()),
        ("providers", ", ".join(facts["providers"]) or "none"),
        ("compiler", build["compiler"]),
        ("CUDA kernels", cuda if build["cuda_version"] else "not built"),
        ("ops", f"opset {build['opset_version']}, programs {build['program_version']}"),
    ]
    show_table(("", ""), rows)
    say(f"Library: {facts['library'] or 'missing'}")
    for problem in facts["problems"]:
        say(problem, "yellow")
