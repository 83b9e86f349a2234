#!/usr/bin/env python3
"""Draws docs/speed.svg from the table of speeds in the README."""

import html
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WIDTH, LABELS, LINE, LONGEST = 640, 270, 22, 4.0


def main() -> None:
    row = re.compile(r"^\| (.+?) \| .+? \| ([0-9.]+)x \|$", re.MULTILINE)
    rows = row.findall((ROOT / "README.md").read_text())
    scale, height = (WIDTH - LABELS - 50) / LONGEST, (len(rows) + 1) * LINE + 16
    shapes = [f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>']
    for index, (job, ratio) in enumerate(rows):
        top, length = 8 + index * LINE, min(float(ratio), LONGEST) * scale
        colour = "#1f77d0" if float(ratio) > 1.1 else "#8a8f98"
        shapes += [
            f'<text x="{LABELS - 8}" y="{top + 15}" text-anchor="end">{html.escape(job)}</text>',
            f'<rect x="{LABELS}" y="{top + 3}" width="{length:.0f}" height="16" fill="{colour}"/>',
            f'<text x="{LABELS + max(length, scale) + 6:.0f}" y="{top + 15}">{ratio}x</text>',
        ]
    level = LABELS + scale
    shapes += [
        f'<path d="M{level:.0f} 6V{height - LINE - 4}" stroke="#222" stroke-dasharray="3"/>',
        f'<text x="{level:.0f}" y="{height - 9}" text-anchor="middle">the best peer</text>',
    ]
    size = f'width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} fill="#222">', *shapes, "</svg>\n"]
    (ROOT / "docs/speed.svg").write_text("\n".join(lines))


if __name__ == "__main__":
    main()
