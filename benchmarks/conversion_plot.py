"""Draws the rows that conversion.py gathered: perplexity against decode speed, both on log scales."""

import argparse
import json
import math
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.lines import Line2D

MARKS = {"int8": "o", "int4": "s", "GRIFFIN": "v", "fixed": "x", "ours": "*", "healed": "P"}
COLOURS = ["#1f83c4", "#d55e00", "#009e73"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    figure, axes = plt.subplots(figsize=(7.5, 4.6), layout="constrained")
    for colour, (model, rows) in zip(COLOURS, json.loads(arguments.rows.read_text()).items()):
        points = {name: (row["decode"], math.exp(row["loss"])) for name, row in rows.items() if name in MARKS}
        for name, point in points.items():
            axes.plot(*zip(points["int8"], point), color=colour, linewidth=0.5, alpha=0.5)
            axes.plot(*point, MARKS[name], color=colour, markersize=8)
        axes.annotate(model, points["int8"], (-20, -18), textcoords="offset points", color=colour)
    axes.set(xscale="log", yscale="log", xlabel="Decoding, tokens a second", ylabel="Perplexity (lower is better)")
    axes.margins(0.12)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(plt.LogLocator(subs=(1, 2, 3, 5)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(plt.NullFormatter())
    axes.grid(alpha=0.2)
    marks = [Line2D([], [], color="#444", marker=mark, linestyle="") for mark in MARKS.values()]
    figure.legend(marks, MARKS, loc="outside upper center", ncols=len(MARKS), frameon=False)
    figure.savefig(arguments.picture, dpi=110)
