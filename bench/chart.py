"""Draw the first table of docs/performance.md as docs/speed.svg."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
WORKLOADS = ["single", "batch32", "mixed", "prefill"]
PANEL, LABEL, BAR, ROW, TOP = 220, 62, 118, 26, 52
STYLE = """text { font: 12px sans-serif; fill: #24292f } .shape { font-weight: bold } rect { fill: #2f6fde }
line { stroke: #24292f; stroke-dasharray: 3 2 } .page { fill: white }"""


def ratios() -> dict[str, list[float]]:
    rows = re.findall(r"^\| `(\S+)` (\| \*\*.*)$", (DOCS / "performance.md").read_text(), re.MULTILINE)
    found = {shape: [float(ratio) for ratio in re.findall(r"\(([\d.]+)×\)", cells)] for shape, cells in rows}
    return {shape: row for shape, row in found.items() if len(row) == len(WORKLOADS)}


def panel(left: int, shape: str, row: list[float]) -> list[str]:
    start, unit = left + LABEL, BAR / max(1.6, *row)
    parts = [f'<text class="shape" x="{left}" y="{TOP - 8}">{shape}</text>']
    for index, (workload, ratio) in enumerate(zip(WORKLOADS, row, strict=True)):
        y, end = TOP + index * ROW, start + ratio * unit
        parts += [
            f'<text x="{left}" y="{y + 14}">{workload}</text>',
            f'<rect x="{start}" y="{y}" width="{ratio * unit:.1f}" height="{ROW - 6}"/>',
            f'<text x="{end + 4:.1f}" y="{y + 14}">{ratio:g}×</text>',
        ]
    peer = f"{start + unit:.1f}"
    return [*parts, f'<line x1="{peer}" x2="{peer}" y1="{TOP - 3}" y2="{TOP + len(row) * ROW - 3}"/>']


def chart(rows: dict[str, list[float]]) -> str:
    width, height = 16 + len(rows) * (PANEL + 10), TOP + len(WORKLOADS) * ROW + 8
    title = "Flotilla's speed on one H100, as a multiple of vLLM's (the dashed line)"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img">',
        f"<title>{title}</title><style>{STYLE}</style>",
        f'<rect class="page" width="{width}" height="{height}"/><text x="12" y="20">{title}</text>',
    ]
    for index, (shape, row) in enumerate(rows.items()):
        parts += panel(12 + index * (PANEL + 10), shape, row)
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(chart(ratios()))
