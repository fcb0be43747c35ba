"""Rewrites the tables of the README and docs/benchmarks.md from files that `--save` wrote.

A table lies between `<!-- table: NAME DEVICE -->` and `<!-- end -->`. It is replaced whole, or left
as it is if no file has its figures.
"""

import argparse
import json
import math
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "README.md", ROOT / "docs" / "benchmarks.md")
BLOCK = re.compile(r"(<!-- table: (\w+) (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
# A column shows the fastest of its contenders.
COLUMNS = {
    "Stock": ("stock",),
    "OpenVINO": ("OpenVINO",),
    "torch.compile": ("default", "max-autotune-no-cudagraphs"),
    "ortweld": ("ortweld",),
}
# By the script: the cases that its table shows, with their labels.
ROWS = {
    "published": {
        "gcn": "PyG's GCN",
        "sage": "PyG's GraphSAGE",
        "gat": "PyG's GAT",
        "smollm": "SmolLM2-135M in bf16, one token",
        "minilm": "all-MiniLM-L6-v2",
        "piper": "Piper",
    },
    "force_fields": {
        "sevennet": "SevenNet-0",
        "mace": "MACE",
        "chgnet": "CHGNet",
        "painn": "PaiNN",
    },
    "rows": {
        "gatv2": "GATv2",
        "graph_transformer": "Graph transformer",
        "interaction": "MeshGraphNets",
        "edge_conv": "EdgeConv",
        "particle_net": "ParticleNet",
        "egnn": "EGNN",
        "tensor_product": "Tensor product",
        "link_scores": "Link scores",
        "lift_splat": "Lift-splat",
    },
    "scatter": {size: size for size in ("4096 x 1024", "4096 x 256", "65536 x 32")},
    "fusion": {name: name for name in ("where_sqrt", "softplus", "select", "cond")},
}


def milliseconds(times: dict[str, float], contenders: tuple[str, ...]) -> str:
    found = [times[name] / 1000 for name in contenders if name in times]
    if not found:
        return ""
    decimals = max(0, 2 - math.floor(math.log10(min(found))))
    return f"{min(found):,.{decimals}f}"


def table(script: str, run: dict) -> str | None:
    cases = run["tables"].get(script, {})
    rows = {label: cases[case] for case, label in ROWS[script].items() if case in cases}
    if not rows:
        return None
    columns = {
        heading: contenders
        for heading, contenders in COLUMNS.items()
        if any(milliseconds(times, contenders) for times in rows.values())
    }
    lines = [f"| Model | {' | '.join(columns)} |", "|---" * (len(columns) + 1) + "|"]
    for label, times in rows.items():
        cells = (milliseconds(times, contenders) for contenders in columns.values())
        lines.append(f"| {label} | {' | '.join(cells)} |")
    return "\n".join([*lines, "", f"{run['machine']}.", ""])


def updated(page: str, runs: dict[str, dict]) -> str:
    def replacement(block: re.Match[str]) -> str:
        opening, script, device, closing = block.groups()
        content = table(script, runs[device]) if device in runs else None
        return opening + content + closing if content else block[0]

    return BLOCK.sub(replacement, page)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="one for each machine")
    saved = [json.loads(path.read_text()) for path in parser.parse_args().files]
    for path in PAGES:
        path.write_text(updated(path.read_text(), {run["device"]: run for run in saved}))
