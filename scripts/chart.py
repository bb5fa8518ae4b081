"""Draw the README's chart from the races that `adaconv bench --out` saved.

Usage: python scripts/chart.py docs/benchmarks.csv docs/images/speedups.png
"""

import csv
import sys
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

OPERATORS = {
    "involution": "Involution",
    "box": "Box convolution",
    "deform_conv": "Deformable convolution",
    "deform_aggregate": "DCNv3/v4 core",
    "roi_pool": "Deformable RoI pooling",
    "psroi_pool": "Position-sensitive pooling",
    "shape_conv": "ShapeConv",
}
PASSES = {
    "forward": ("Forward", "#6baed6", -0.2),
    "backward": ("Forward + backward", "#fd9e5a", 0.2),
}

table, picture = map(Path, sys.argv[1:])
races = [row for row in csv.DictReader(table.read_text("utf-8").splitlines()) if row["speedup"]]
figure = Figure(figsize=(8, 4.2), layout="constrained")
axes = figure.subplots()
for passes, (label, colour, shift) in PASSES.items():
    for place, operator in enumerate(OPERATORS):
        chosen = [row for row in races if (row["operator"], row["passes"]) == (operator, passes)]
        speedups = [float(row["speedup"]) for row in chosen]
        mean, y = geometric_mean(speedups), place + shift
        axes.barh(y, mean - 1, 0.38, left=1, color=colour, label=None if place else label)
        axes.plot(speedups, [y] * len(speedups), "|", color="0.25", markersize=5)
        axes.annotate(f"{mean:.1f}x", (1.01, y), xycoords=("axes fraction", "data"), va="center")
axes.axvline(1, color="black", linewidth=1)
axes.set_xscale("log")
axes.set_xticks([1, 2, 5, 10, 20], ["1x", "2x", "5x", "10x", "20x"])
axes.tick_params("x", which="minor", labelbottom=False)
axes.set_xlabel(
    "Speed-up over the fastest rival. Bars are geometric means, and ticks single cases."
)
axes.set_yticks(range(len(OPERATORS)), list(OPERATORS.values()))
axes.invert_yaxis()
axes.spines[["top", "right"]].set_visible(False)
axes.legend(loc="lower right", frameon=False)
figure.savefig(picture, dpi=110)
