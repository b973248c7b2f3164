"""Draws the figures that race.py kept: decoding speed against KL, a panel for each model."""

import argparse
import statistics
from pathlib import Path

import matplotlib.pyplot as plt

from bypath.files import read_json

TICKS = (0.001, 0.003, 0.01, 0.03, 0.1)
LABELS_BELOW = ("int4", "IQ4_KS")  # above, each would cover its neighbour's
ENGINES = {"Bypath": ("#1f83c4", "o"), "ik_llama.cpp": ("#d55e00", "s"), "llama.cpp": ("#777777", "^")}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    models = read_json(arguments.figures)
    figure, panels = plt.subplots(1, len(models), figsize=(5 * len(models), 4.4), layout="constrained", squeeze=False)
    for axes, (model, rows) in zip(panels[0], models.items()):
        for engine, (colour, mark) in ENGINES.items():
            own = {label.partition(" ")[2]: row for label, row in rows.items() if label.split()[0] == engine}
            points = {name: (row["kl"], statistics.median(row["decode"])) for name, row in own.items()}
            axes.scatter(*zip(*points.values()), color=colour, marker=mark, label=engine)
            for name, point in points.items() if engine != "llama.cpp" else ():  # it lies below the same file's point
                text, offset = name.replace(", calibrated", "*"), (0, -13 if name in LABELS_BELOW else 6)
                axes.annotate(text, point, offset, textcoords="offset points", color=colour, ha="center", fontsize=8)
        axes.set(title=model, xscale="log", xlabel="KL from f32, in nats (lower is better)", ylabel="Tokens a second")
        axes.set_xticks(TICKS, map(str, TICKS))
        axes.minorticks_off()
        axes.margins(0.1)
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.2)
    panels[0][0].legend(title="* calibrated", loc="lower right")
    figure.savefig(arguments.picture, dpi=100)
