"""Prints a run's tables, or writes them and the chart into docs/. Run it in the harness environment."""

import argparse
import re
from pathlib import Path

import tables
from environments import ROOT
from results import Results

PAGE = ROOT / "docs" / "performance.md"


def rewritten(page: str, results: Results) -> str:
    """The page with each region between `<!-- NAME -->` and `<!-- /NAME -->` replaced, and its prose untouched."""
    for name, text in tables.regions(results):
        if not (region := re.search(f"<!-- {name} -->\n(.*?)<!-- /{name} -->", page, re.DOTALL)):
            raise SystemExit(f"{PAGE} has no region between <!-- {name} --> and <!-- /{name} -->")
        page = f"{page[: region.start(1)]}\n{text}\n\n{page[region.end(1) :]}"
    return page


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--write", action="store_true", help=f"rewrite {PAGE.name} and its chart")
    arguments = parser.parse_args()
    results = Results.read(arguments.results)
    if arguments.write:
        import chart

        PAGE.write_text(rewritten(PAGE.read_text(encoding="utf-8"), results), encoding="utf-8")
        chart.draw(results, PAGE.with_suffix(".svg"))
        print(f"rewrote {PAGE}")
        return
    for name, text in tables.regions(results):
        if text != tables.NOT_RUN:
            measured = [line for line in text.splitlines() if "**not measured**" not in line]
            if not measured[-1].startswith("| ---"):
                print(f"\n{name}:", *measured, sep="\n")


if __name__ == "__main__":
    main()
