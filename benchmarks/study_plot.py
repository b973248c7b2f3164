"""Draw the gain of experts over their dense twin against the budget, from the runs that study.py kept."""

import argparse
import math
import statistics
from collections import defaultdict
from pathlib import Path

from bypath.files import read_json

LEFT, TOP, WIDTH, HEIGHT = 50, 15, 330, 180


def gains(study: Path) -> dict[float, list[float]]:
    """Per cent, for each budget in millions of tokens and each seed."""
    found = defaultdict(list)
    for path in sorted(study.glob("micro-experts-*/score.json")):
        experts = read_json(path)
        dense = read_json(study / path.parent.name.replace("experts", "dense") / path.name)
        millions = round(experts["training"]["tokens"] / 1e6, 1)
        found[millions].append(100 * (1 - experts["bits_per_byte"] / dense["bits_per_byte"]))
    return dict(sorted(found.items()))


def drawing(points: dict[float, list[float]]) -> str:
    low, high = min(points) / 1.3, max(points) * 1.3
    every = [0, *(gain for seeds in points.values() for gain in seeds)]
    least, most = math.floor(min(every)), math.ceil(max(every))

    def x(millions):
        return round(LEFT + WIDTH * math.log(millions / low, high / low), 1)

    def y(gain):
        return round(TOP + HEIGHT * (most - gain) / (most - least), 1)

    means = " ".join(f"{x(millions)},{y(statistics.fmean(seeds))}" for millions, seeds in points.items())
    parts = ['<rect width="400" height="240" fill="white"/>']
    for gain in (half / 2 for half in range(2 * least, 2 * most + 1)):
        parts.append(f'<path d="M{LEFT} {y(gain)}h{WIDTH}" stroke="#ddd"/>')
        parts.append(f'<text x="{LEFT - 16}" y="{y(gain) + 4}">{gain:g}</text>')
    parts.append(f'<polyline points="{means}" fill="none" stroke="#1f83c4" stroke-width="2"/>')
    for millions, seeds in points.items():
        parts += [f'<circle cx="{x(millions)}" cy="{y(gain)}" r="3" fill="#1f83c4"/>' for gain in seeds]
        parts.append(f'<text x="{x(millions)}" y="{TOP + HEIGHT + 16}">{millions:g}M</text>')
    parts.append(f'<text x="{LEFT + WIDTH / 2}" y="232">training tokens of each twin (log scale)</text>')
    parts.append(f'<text transform="translate(14 {TOP + HEIGHT / 2}) rotate(-90)">% fewer bits than dense</text>')
    style = 'font-family="sans-serif" font-size="12" text-anchor="middle"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 400 240" width="500" {style}>', *parts, "</svg>\n"]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path, help="the --out of study.py")
    parser.add_argument("--out", type=Path, default=Path("docs/study.svg"))
    arguments = parser.parse_args()
    arguments.out.write_text(drawing(gains(arguments.study)), encoding="utf-8")
