"""run.py BUILD: unscaling, clipping and AdamW for libtorch, against its own operations called from C++."""

import json
import math
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any


def table(rows: list[dict[str, Any]], task: str) -> None:
    """The first way is halfamp's, the last only moves memory, and those between are libtorch's."""
    rows = [row for row in rows if row["task"] == task]
    ways = list(dict.fromkeys(row["way"] for row in rows))
    print(f"{'':26}" + "".join(f"{way:>17}" for way in ways) + f"{'speed-up':>10}")
    for model in dict.fromkeys(row["model"] for row in rows):
        runs = [[row for row in rows if (row["model"], row["way"]) == (model, way)] for way in ways]
        results = [run[0]["result"] for run in runs[:-1]]
        # libtorch sums a norm in float, which drifts over millions of equal values.
        if not math.isclose(min(results), max(results), rel_tol=0.05):
            sys.exit(f"the ways disagree on {model}: {results}")
        times = [median(row["ms"] for row in run) for run in runs]
        print(f"{model:26}" + "".join(f"{time:17.2f}" for time in times) + f"{min(times[1:-1]) / times[0]:10.2f}")


def main(build: Path) -> None:
    rows = [json.loads(line) for line in subprocess.check_output([build / "libtorch_bench"], text=True).splitlines()]
    print(f"Unscale and clip of float gradients on {rows[0]['threads']} threads, in ms (median).")
    print("The speed-up is over the faster of libtorch's two ways; 'multiply' is one bare pass in place.")
    table(rows, "unscale")
    print("\nA step with clipping: grad_scaler and libtorch::adamw, against clip_grad_norm_ and torch::optim::AdamW.")
    print("The bare loops move as many bytes as halfamp does.")
    table(rows, "step")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
