"""Draws the README's chart from figures that rows.py wrote with --save."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure

MODELS = {
    "gatv2": "GATv2",
    "graph_transformer": "Graph transformer",
    "interaction": "MeshGraphNets",
    "tracker": "Particle tracking",
    "edge_conv": "EdgeConv",
    "particle_net": "ParticleNet",
}
# key in the figures -> (label, colour)
CONTENDERS = {
    "stock": ("stock ONNX Runtime", "#555555"),
    "torch.compile": ("torch.compile", "#e69f00"),
    "ortweld": ("ortweld", "#0072b2"),
}


def draw(axes: Axes, title: str, times: dict[str, dict[str, float]]) -> None:
    for row in times.values():  # the faster of its modes
        row["torch.compile"] = min(row["default"], row["max-autotune-no-cudagraphs"])
    places, height = np.arange(len(MODELS)), 0.85 / len(CONTENDERS)
    for k, (key, (label, colour)) in enumerate(CONTENDERS.items()):
        speeds = [times[model]["stock"] / times[model][key] for model in MODELS]
        bars = axes.barh(places + k * height, speeds, height, label=label, color=colour)
        milliseconds = (times[model][key] / 1e3 for model in MODELS)
        labels = [f"{ms:.{(ms < 10) + (ms < 100)}f} ms" for ms in milliseconds]
        axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.set_yticks(places + height * (len(CONTENDERS) - 1) / 2, MODELS.values())
    axes.set(title=title, xlabel="times as fast as stock ONNX Runtime")
    axes.margins(x=0.16, y=0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the SVG file to write")
    parser.add_argument("panels", nargs="+", metavar="TITLE=FIGURES.json")
    settings = parser.parse_args()
    rcParams.update({"svg.hashsalt": "ortweld", "svg.fonttype": "none"})
    figure = Figure(figsize=(4.6 * len(settings.panels), 4), layout="constrained")
    panels = figure.subplots(1, len(settings.panels), squeeze=False)[0]
    for axes, panel in zip(panels, settings.panels, strict=True):
        title, path = panel.rsplit("=", 1)
        draw(axes, title, json.loads(Path(path).read_text()))
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=len(CONTENDERS), frameon=False)
    figure.savefig(settings.output, metadata={"Date": None})
