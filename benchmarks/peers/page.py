"""Writes a machine's results into the performance page: one table, and a chart of its ratios."""

import math
from html import escape

from models import TITLES

from kilnlm.bench.turns import describe

START, END = "<!-- make bench: start -->", "<!-- make bench: end -->"
CHART = "performance.svg"
HEADER = "| Model | Work | kilnlm | Peer | Its result | Ratio | Bandwidth | Rounds |\n|---|---|---|---|---|---|---|---|"
COLOURS = dict(zip(TITLES, ("#b8421b", "#d99a1e", "#2a7f9e", "#55636e", "#9aa5ad"), strict=True))
LEFT, WIDTH, LINE = 270, 410, 20


def table_line(model, row):
    ours, theirs = (describe(row[side], row["unit"]) for side in ("ours", "theirs"))
    share = f"{row['share']:.0%}" if row["share"] else ""
    cells = TITLES[model], row["work"], ours, row["peer"], theirs, f"**{row['ratio']:.2f}**", share
    return f"| {' | '.join(cells)} | {row['ours']['rounds']} |"


def chart(rows):
    """A line for each kind of work and a dot for each model, on a scale of doublings."""
    works = list(dict.fromkeys(row["work"] for _, row in rows))
    powers = [math.log2(row["ratio"]) for _, row in rows]
    low, high = math.floor(min(0, *powers)), math.ceil(max(1, *powers))
    bottom = LINE * (len(works) + 2)

    def x(power):
        return round(LEFT + WIDTH * (power - low) / (high - low))

    def y(work):
        return LINE * (works.index(work) + 2)

    def text(left, top, words, anchor):
        return f'<text x="{left}" y="{top + 4}" text-anchor="{anchor}">{escape(words)}</text>'

    def dot(left, top, model):
        return f'<circle cx="{left}" cy="{top}" r="5" fill="{COLOURS[model]}" fill-opacity=".85"/>'

    parts = ['<rect width="100%" height="100%" fill="#fff"/>']
    for power in range(low, high + 1):
        parts.append(f'<path d="M{x(power)} 28V{bottom - 10}" stroke="{"#ddd" if power else "#333"}"/>')
        parts.append(text(x(power), bottom, f"{2**power:g}x", "middle"))
    for work in works:
        parts += text(LEFT - 12, y(work), work, "end"), f'<path d="M{LEFT} {y(work)}h{WIDTH}" stroke="#eee"/>'
    parts += [dot(x(power), y(row["work"]), model) for (model, row), power in zip(rows, powers, strict=True)]
    for index, model in enumerate(dict.fromkeys(model for model, _ in rows)):
        parts += dot(14 + 140 * index, 14, model), text(24 + 140 * index, 14, TITLES[model], "start")
    size = f'width="{LEFT + WIDTH + 24}" height="{bottom + 14}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def write_page(path, results, order):
    """`order` has the names of the comparisons."""
    found = results["models"]
    runs = [(model, found[model][name]) for model in TITLES for name in order if name in found.get(model, ())]
    rows = [(model, row) for model, run in runs for row in run["rows"]]
    before, rest = path.read_text().split(START)
    low, high = (f"{pick(run['bandwidth'] for _, run in runs) / 1e9:.0f}" for pick in (min, max))
    lines = [
        f"On {results['machine']}, which read memory at {' to '.join(dict.fromkeys((low, high)))} GB/s.\n",
        f"![The ratios of the table below]({CHART})\n",
        HEADER,
        *(table_line(model, row) for model, row in rows),
    ]
    # The JavaScript row is held against a floor, which is no rival.
    path.with_name(CHART).write_text(chart([(model, row) for model, row in rows if row["unit"] != "ms"]))
    path.write_text("\n".join([before + START + "\n", *lines, "\n" + END + rest.split(END)[1]]))
