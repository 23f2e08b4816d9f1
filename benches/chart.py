#!/usr/bin/env python3
"""Draws the workloads of `compare.py --json FILE` as multiples of runc's time. Usage: chart.py FILE > OUT.svg"""
import json
import math
import sys
from pathlib import Path

COLOURS = {"cloison": "#1f6feb", "runsc": "#9aa4af"}
LEFT, TOP, WIDTH, ROW, BAR = 130, 34, 480, 34, 13


def text(x: float, y: float, words: str, anchor: str = "start", colour: str = "#24292f") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def main() -> None:
    table = json.loads(Path(sys.argv[1]).read_text())
    rows = {row.removesuffix("-ms").replace("workloads-geomean", "geometric mean"):
            {name: times[name] / times["runc"] for name in COLOURS}
            for row, times in table.items() if row.endswith("-ms") and row != "start-ms"}
    doublings = math.ceil(math.log2(max(max(ratios.values()) for ratios in rows.values())))
    bottom = TOP + ROW * len(rows)

    def place(ratio: float) -> float:
        return LEFT + WIDTH * max(math.log2(ratio), 0.02) / doublings

    parts = [f'<rect width="100%" height="100%" fill="white"/>{text(LEFT, 18, "Time as a multiple of runc’s")}']
    for index, (name, colour) in enumerate(COLOURS.items()):
        parts.append(text(LEFT + WIDTH - 130 + 75 * index, 18, f"■ {name}", colour=colour))
    for ratio in (2**power for power in range(doublings + 1)):
        parts.append(f'<path d="M{place(ratio):.0f} {TOP - 6}V{bottom}" stroke="#d8dee4"/>')
        parts.append(text(place(ratio), bottom + 14, f"{ratio}×", "middle"))
    for number, (row, ratios) in enumerate(rows.items()):
        parts.append(text(LEFT - 8, TOP + ROW * number + BAR + 4, row, "end"))
        for index, (name, colour) in enumerate(COLOURS.items()):
            y, end = TOP + ROW * number + BAR * index, place(ratios[name])
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{end - LEFT:.0f}" height="{BAR - 1}" fill="{colour}"/>')
            parts.append(text(end + 4, y + BAR - 3, f"{ratios[name]:.1f}"))
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDTH + 50}" height="{bottom + 24}" '
          'font-family="sans-serif" font-size="12">', *parts, "</svg>", sep="\n")


if __name__ == "__main__":
    main()
