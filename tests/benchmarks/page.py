"""Fills the marked blocks of docs/performance.md from the results, and draws its chart."""

import re
from pathlib import Path

from tests.benchmarks import tables
from tests.benchmarks.chart import draw
from tests.benchmarks.targets import targets

DOCS = Path(__file__).parents[2] / "docs"
CHART = "images/performance.svg"
_BLOCK = re.compile(r"(<!-- measured: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def write_page(results, folder):
    """A block whose section has no results stays as it is."""

    def chart(rows):
        (folder / CHART).parent.mkdir(exist_ok=True)
        draw(tables.by_model(rows), folder / CHART)
        return f"![Time and peak memory of each tool on each ONNX model]({CHART})"

    blocks = {**tables.BLOCKS, "chart": ("tools", chart)}

    def filled(match):
        if match[2] == "targets":
            return f"{match[1]}{targets(results)}\n{match[3]}"
        section, render = blocks[match[2]]
        rows = results.get(section)
        return f"{match[1]}{render(rows)}\n{match[3]}" if rows else match[0]

    page = (DOCS / "performance.md").read_text()
    (folder / "performance.md").write_text(_BLOCK.sub(filled, page))
    print(f"Wrote {folder / 'performance.md'}")
