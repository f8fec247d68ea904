"""A chart and Markdown tables from the results of `gpu.py --json`.

python benchmarks/chart.py results.json -o docs/reference/speedup.svg
"""

import json
import math
import statistics
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from html import escape
from pathlib import Path

from tables import is_chosen, new_parser, print_table, save

_STREAMING = ("elementwise", "reduction")

# A page's theme need not be the browser's, so each colour is one that reads on white and on black.
_INK, _FASTER, _SLOWER = "#747d88", "#2f8fd8", "#d9772b"
_COLUMN, _LABEL, _PLOT, _ROW, _TOP = 430, 165, 215, 16, 50


@dataclass(frozen=True)
class Row:
    name: str
    us: dict[str, float]
    best_peer: str
    speedup: float
    share_of_copy: float


Groups = dict[str, list[Row]]


def _mean(rows: list[Row]) -> float:
    return statistics.geometric_mean(row.speedup for row in rows)


def print_tables(groups: Groups) -> None:
    for group, rows in groups.items():
        sides = [*dict.fromkeys(side for row in rows for side in row.us if "@" not in side)]
        header = [group.capitalize(), *(f"{side}, µs" for side in sides), "Peer", "Speed-up"]
        header += ["Of the copy rate"] * (group in _STREAMING)
        lines = [
            [
                row.name,
                *(f"{row.us[side]:.2f}" if side in row.us else "-" for side in sides),
                row.best_peer,
                f"{row.speedup:.2f}x",
                f"{row.share_of_copy:.0%}",
            ]
            for row in rows
        ]
        lines.append(
            ["**Geometric mean**", *[""] * (len(sides) + 1), f"**{_mean(rows):.2f}x**", ""]
        )
        print_table(header, (line[: len(header)] for line in lines))


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{escape(words)}</text>'


def _panel(group: str, rows: list[Row], low: float, high: float) -> Iterator[str]:
    """Bars grow either way from 1x, on a log scale from `low` to `high`."""

    def place(speedup: float) -> float:
        return _LABEL + _PLOT * math.log(speedup / low) / math.log(high / low)

    title = f"{group.capitalize()}: geometric mean {_mean(rows):.2f}x"
    yield _text(0, 0, title, ' font-size="13" font-weight="bold"')
    for number, row in enumerate(rows, 1):
        y = number * _ROW + 2
        left, right = sorted((place(1), place(row.speedup)))
        colour = _FASTER if round(row.speedup, 2) >= 1 else _SLOWER
        yield _text(_LABEL - 8, y, row.name, ' text-anchor="end"')
        yield (
            f'<rect x="{left:.1f}" y="{y - 9}" width="{right - left:.1f}" height="10" '
            f'fill="{colour}"/>'
        )
        yield _text(right + 5, y, f"{row.speedup:.2f}")
    yield f'<path d="M{place(1):.1f} 6v{len(rows) * _ROW}" stroke="{_INK}"/>'


def chart(groups: Groups, gpu: str) -> str:
    """The longest group has a column to itself, and the others share one."""
    speedups = [row.speedup for rows in groups.values() for row in rows]
    low, high = min(0.8, *speedups), max(1.25, *speedups)
    longest = max(groups, key=lambda group: len(groups[group]))
    title = f"rocfuse's speed-up over the best PyTorch peer, measured on an {gpu}"
    parts = [
        f"<title>{escape(title)}</title>",
        _text(8, 16, title, ' font-size="14" font-weight="bold"'),
        _text(8, 32, "Bars start at 1x and are on a log scale. To the right, rocfuse is faster."),
    ]
    bottoms = [_TOP, _TOP]
    for group, rows in groups.items():
        column = int(group == longest and len(groups) > 1)
        parts.append(f'<g transform="translate({8 + column * _COLUMN} {bottoms[column] + 10})">')
        parts += [*_panel(group, rows, low, high), "</g>"]
        bottoms[column] += (len(rows) + 2) * _ROW
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{2 * _COLUMN}" height="{max(bottoms)}" '
        f'viewBox="0 0 {2 * _COLUMN} {max(bottoms)}" role="img" '
        f'font-family="system-ui, sans-serif" font-size="11" fill="{_INK}">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("results", type=Path, help="written by gpu.py --json")
    parser.add_argument("-o", dest="svg", type=Path, help="write the chart here")
    options = parser.parse_args()
    report = json.loads(options.results.read_text())
    rate = report["copy_gb_per_s"]
    groups: Groups = {}
    for name, result in report["workloads"].items():
        if is_chosen(options, name, result["group"]):
            us, best = result["us"], result["peer"]
            share = result["bytes"] / us["rocfuse"] / 1000 / rate
            row = Row(name, us, best, us[best] / us["rocfuse"], share)
            groups.setdefault(result["group"], []).append(row)
    if not groups:
        parser.error("no workload matches --only")
    print(f"{report['gpu']}, PyTorch {report['torch']}. A copy moves {rate:.0f} GB/s.\n")
    print_tables(groups)
    save(options, {group: list(map(asdict, rows)) for group, rows in groups.items()})
    if options.svg:
        options.svg.write_text(chart(groups, report["gpu"]))


if __name__ == "__main__":
    main()
