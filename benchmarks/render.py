"""Prints a run's targets, or writes its tables and chart into the manual. Run it in the harness environment."""

import argparse
import re
from collections.abc import Iterable
from pathlib import Path

import tables
import targets
from environments import ROOT
from results import Results

PAGE = ROOT / "docs" / "performance.md"


def rewrite(path: Path, regions: Iterable[tuple[str, str]]) -> None:
    """Replaces each region between `<!-- NAME -->` and `<!-- /NAME -->`, and leaves the prose untouched."""
    page = path.read_text(encoding="utf-8")
    for name, text in regions:
        if not (region := re.search(f"<!-- {name} -->\n(.*?)<!-- /{name} -->", page, re.DOTALL)):
            raise SystemExit(f"{path} has no region between <!-- {name} --> and <!-- /{name} -->")
        page = f"{page[: region.start(1)]}\n{text}\n\n{page[region.end(1) :]}"
    path.write_text(page, encoding="utf-8")
    print(f"rewrote {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--write", action="store_true", help=f"rewrite {PAGE.name}, its chart and the README's table")
    arguments = parser.parse_args()
    results = Results.read(arguments.results)
    measured = [target for target in targets.every_target(results) if target.verdict != targets.UNMEASURED]
    print(tables.target_table(measured))
    if arguments.write:
        import chart

        rewrite(PAGE, tables.regions(results))
        chart.draw(results, PAGE.with_suffix(".svg"))
        rewrite(ROOT / "README.md", [("speed", tables.speed(results))])


if __name__ == "__main__":
    main()
