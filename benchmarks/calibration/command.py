"""Prints a Markdown table of how well the errors and 95% intervals match the truth, and fails if any do not."""

import argparse
import json
import math
import sys
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import dependent, kinked, smooth
from .design import Design, Row, run
from .rule import Measure, Verdict

DESIGNS = smooth.DESIGNS | kinked.DESIGNS | dependent.DESIGNS
_COLUMNS = ("Design", "Covariance", "Worst", "Claimed", "Ratio", "Coverage", "Tolerance", "Verdict")


def _cell(measure: Measure | None) -> str:
    return "" if measure is None else f"{measure.value:.3f} ± {measure.mcse:.3f}"


def _line(design: str, tolerance: str, row: Row) -> str:
    worst = row.verdicts[row.worst]
    measures = map(_cell, (worst.share, worst.ratio, worst.coverage))
    cells = [design, row.cov, f"`{row.worst}`", *measures, tolerance, "pass" if row.passed else "**FAIL**"]
    return f"| {' | '.join(cells)} |"


def _numbers(verdict: Verdict) -> dict[str, Any]:
    """For JSON, in which a number that is missing or not finite is null."""
    numbers = {"used": verdict.used}
    for name, measure in [("share", verdict.share), ("ratio", verdict.ratio), ("coverage", verdict.coverage)]:
        numbers[name], numbers[f"{name}_mcse"] = measure or (math.nan, math.nan)
    return {name: value if math.isfinite(value) else None for name, value in numbers.items()}


def _record(name: str, design: Design, row: Row, seconds: float) -> dict[str, Any]:
    return {
        "design": name,
        "title": design.title,
        "cov": row.cov,
        "reps": row.reps,
        "tolerance": design.tolerance._asdict(),
        "passed": row.passed,
        "convention": row.cov in design.conventions,
        "worst": row.worst,
        "parameters": {parameter: _numbers(verdict) for parameter, verdict in row.verdicts.items()},
        "design_cpu_seconds": seconds,
    }


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks calibration", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(DESIGNS), metavar="name", help=f"any of {', '.join(DESIGNS)}")
    parser.add_argument("--reps", type=int, default=2000, help="replicates; the slowest designs run a part of them")
    parser.add_argument("--json", type=Path, help="file to write every parameter's results to")
    options = parser.parse_args(arguments)
    if options.reps < 2:
        parser.error("--reps must be at least 2")

    records = []
    print(f"| {' | '.join(_COLUMNS)} |\n{'|---' * len(_COLUMNS)}|")
    for name in options.only or DESIGNS:
        design, began = DESIGNS[name], time.process_time()
        # Seeded by name, so that designs are independent and a new one leaves the others' data alone.
        rows = run(design, options.reps, seed=zlib.crc32(name.encode()) >> 1)
        seconds = time.process_time() - began
        for i, row in enumerate(rows):
            print(_line("" if i else f"`{name}`: {design.title}", design.tolerance.name, row), flush=True)
            records.append(_record(name, design, row, seconds))
        if options.json:
            options.json.write_text(json.dumps({"rows": records}, indent=1))
    failed = [record for record in records if not record["passed"]]
    print(f"\n{len(records) - len(failed)} of {len(records)} rows pass.")
    if faults := [f"{record['design']} ({record['cov']})" for record in failed if not record["convention"]]:
        sys.exit(f"Not calibrated: {'; '.join(faults)}")
