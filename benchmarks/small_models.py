"""The small models of some folders, beside stock.

NAME.onnxtxt is a model, and NAME.json gives each input's type, shape and range. Those in fast/
must gain, on one CPU thread: set OMP_NUM_THREADS=1. No model may lose, on either device.
"""

from __future__ import annotations

from pathlib import Path

from common import THREADS, Table, arguments, race, stock_and_welded
from never_slower import SLOW, models_in, never_slower

FAST = Path(__file__).with_name("fast")
GAINS = {
    "symbolic_width": 3,
    "slice_late": 4,
    "short_axis": 5,
    "batched_3x3": 6,
    "pair_distances": 15,
    "batch_first": 25,
    "padded_sum": 12,
    "gathered_weights": 5,
    "all_experts": 1.8,
    "repeated_heads": 2.5,
    "bilinear_sum": 3,
    "radius_graph": 8,
    "loop_assign": 50,
    "mask_assign": 5,
    "masked_rows": 12,
    "dropped_indices": 4,
    "padded_segments": 10,
    "block_by_coordinates": 20,
    "gather_windows": 15,
    "loop_recurrence": 8,
    "loop_whole_slices": 15,
}

if __name__ == "__main__":
    settings = arguments(__doc__, str(FAST), str(SLOW))
    table = Table(settings.save)
    for folder in settings.cases:
        for name, model, feed in models_in(Path(folder)):
            times = race(stock_and_welded(model, feed, settings.device), tolerance=5e-3)
            targets = never_slower(times)
            if name in GAINS and settings.device == "cpu" and THREADS == 1:
                gain = times["stock"] / times["ortweld"]
                targets = {f">= {GAINS[name]}x stock": gain >= GAINS[name]}
            table.add(name, times, targets)
