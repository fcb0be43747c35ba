"""Rewrites the tables of the README and docs/benchmarks.md from a file that `--save` wrote.

A table lies between `<!-- table: SCRIPT... DEVICE -->` and `<!-- end -->`. It is replaced whole, or
left as it is if the file has none of its figures.
"""

import argparse
import json
import math
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "README.md", ROOT / "docs" / "benchmarks.md")
BLOCK = re.compile(r"(<!-- table: ([\w ]+) (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
# A column shows the least figure of its contenders.
COLUMNS = {
    "Stock": ("stock",),
    "MoE": ("MoE",),
    "OpenVINO": ("OpenVINO",),
    "torch.compile": ("default", "max-autotune-no-cudagraphs"),
    "`--standard-ops`": ("standard ops",),
    "ortweld": ("ortweld",),
    "As a CUDA graph": ("as a CUDA graph",),
}
# Times are shown in ms.
DIVISORS = {"us": 1000, "MB": 1}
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
        "sevennet:changing": "SevenNet-0 on 64 atoms, with changing pairs",
        "mace:changing": "MACE on 64 atoms, with changing pairs",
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
        "raft_lookup": "RAFT's lookup",
        "dgcnn": "DGCNN",
        "gmm": "PyG's GMMConv",
    },
    "scatter": {size: size for size in ("4096 x 1024", "4096 x 256", "65536 x 32")},
    "fusion": {
        "where_sqrt": "A Where between a root and an exponential",
        "softplus": "Softplus with a threshold",
        "select_elementwise": "A choice on a mean, by Where",
        "cond_elementwise": "The same choice, by If",
    },
    "experts": {
        "float32:1": "Experts, 1 token",
        "float32:16": "Experts, 16 tokens",
        "float32:512": "Experts, 512 tokens",
        "float32:4096": "Experts, 4,096 tokens",
        "bf16:1": "Experts in bf16, 1 token",
        "bf16:16": "Experts in bf16, 16 tokens",
        "bf16:512": "Experts in bf16, 512 tokens",
        "bf16:4096": "Experts in bf16, 4,096 tokens",
        "rgcn": "FastRGCNConv",
    },
    "small_models": {
        "loop_recurrence": "A linear recurrence in a Loop",
        "loop_assign": "Assignments in a Loop",
        "mask_assign": "`y[mask] = f(x[mask])`",
        "bilinear_sum": "GridSample and a weighted sum",
        "radius_graph": "All pairs within a radius",
    },
    "bags": {"sum": "An EmbeddingBag's sum of 2,048 bags"},
    "scatter_spellings": {"rotary, dynamo": "`x[..., ::2] = u` on 8 x 512 x 64"},
    "device_loops": {"decoder": "A greedy decoder's 48 steps"},
    "memory": {"gcn_dynamo": "PyG's GCN", "gatv2": "GATv2", "interaction": "MeshGraphNets"},
    "standard_ops": {
        "gcn_dynamo": "PyG's GCN",
        "sage_max_dynamo": "PyG's GraphSAGE, with a maximum",
        "index_add": "`index_add`, whose original loses updates on several threads",
    },
}


def cell(row: dict, contenders: tuple[str, ...]) -> str:
    found = [figure for name, figure in row["figures"].items() if name in contenders]
    if not found:
        return ""
    least = min(found) / DIVISORS[row["unit"]]
    decimals = max(0, 2 - math.floor(math.log10(least)))
    return f"{least:,.{decimals}f}"


def table(scripts: list[str], saved: list[dict]) -> str | None:
    by_case = {(row["script"], row["case"]): row for row in saved}
    rows = {
        label: by_case[script, case]
        for script in scripts
        for case, label in ROWS[script].items()
        if (script, case) in by_case
    }
    if not rows:
        return None
    columns = {
        heading: contenders
        for heading, contenders in COLUMNS.items()
        if any(cell(row, contenders) for row in rows.values())
    }
    lines = [f"| Model | {' | '.join(columns)} |", "|---" * (len(columns) + 1) + "|"]
    for label, row in rows.items():
        cells = (cell(row, contenders) for contenders in columns.values())
        lines.append(f"| {label} | {' | '.join(cells)} |")
    machines = dict.fromkeys(f"{row['machine']}." for row in rows.values())
    return "\n".join([*lines, "", *machines, ""])


def updated(page: str, saved: list[dict]) -> str:
    def replacement(block: re.Match[str]) -> str:
        opening, scripts, device, closing = block.groups()
        content = table(scripts.split(), [row for row in saved if row["device"] == device])
        return opening + content + closing if content else block[0]

    return BLOCK.sub(replacement, page)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    saved = [json.loads(line) for line in parser.parse_args().file.read_text().splitlines()]
    for path in PAGES:
        path.write_text(updated(path.read_text(), saved))
