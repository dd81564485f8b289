"""Runs the comparisons, and keeps their mean loss curves for the plot. It goes on from the runs that have finished.

Usage: python -m evidence.compare FOLDER [NAME ...]
FOLDER gets the data and a report for each comparison. `roberta` needs polarity.csv in it.
"""

import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from evidence import LOSSES, data
from evidence.comparisons import COMPARISONS


def mean_curves(report: dict[str, Any]) -> dict[str, list[tuple[int, float]]]:
    curves = {}
    for variation in (row["variation"] for row in report["variations"]):
        runs = [run["curve"] for run in report["runs"] if run["variation"] == variation]
        by_step = zip(*runs, strict=True)
        curves[variation] = [(logs[0][0], round(statistics.fmean(log[1] for log in logs), 4)) for logs in by_step]
    return curves


def main(folder: Path, names: list[str]) -> None:
    if unknown := set(names) - COMPARISONS.keys():
        sys.exit(f"there is no comparison {min(unknown)!r}. Choose from {', '.join(COMPARISONS)}")
    folder.mkdir(parents=True, exist_ok=True)
    data.write_all(folder)
    for name in names or COMPARISONS:
        command = [sys.executable, "-m", "leanstep", "compare", *COMPARISONS[name].flags(), "--output_dir", name]
        subprocess.run(command, cwd=folder, check=True)
        losses = json.loads(LOSSES.read_text()) if LOSSES.exists() else {}
        losses[name] = mean_curves(json.loads((folder / name / "report.json").read_text()))
        lines = (f"{json.dumps(key)}: {json.dumps(curves)}" for key, curves in sorted(losses.items()))
        LOSSES.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:]) if sys.argv[1:] else sys.exit(__doc__)
