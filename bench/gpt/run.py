"""run.py BUILD: trains examples/gpt over three seeds, compares each way's loss with float32's, and draws the curves."""

import subprocess
import sys
from pathlib import Path
from statistics import mean

import curves

SEEDS, STEPS, DECAY, TOLERANCE = (1, 2, 3), 2500, 0.1, 0.005

# A way's validation loss by step.
Losses = dict[str, dict[int, float]]


def train(build: Path, seed: int) -> Losses:
    path = build / f"seed{seed}.tsv"
    program = build.parents[1] / "examples/gpt/gpt"
    settings = [f"--seed={seed}", f"--steps={STEPS}", f"--weight-decay={DECAY}"]
    subprocess.run([program, *settings, "--threads=1", f"--curves={path}"], check=True)
    losses: Losses = {}
    for way, step, loss in (line.split("\t") for line in path.read_text().splitlines()):
        losses.setdefault(way, {})[int(step)] = float(loss)
    return losses


def main(build: Path) -> None:
    build.mkdir(parents=True, exist_ok=True)
    runs = [train(build, seed) for seed in SEEDS]
    means = {way: {step: mean(run[way][step] for run in runs) for step in curve} for way, curve in runs[0].items()}
    baseline = next(iter(means))
    excess = {
        way: {step: loss / means[baseline][step] - 1 for step, loss in curve.items()} for way, curve in means.items()
    }

    print(f"\nValidation loss after {STEPS} steps, and how far it is above float32's.")
    print(f"{'':31}{'mean':>18}" + "".join(f"{f'seed {seed}':>18}" for seed in SEEDS))
    for way in means:
        cells = ((run[way][STEPS], run[baseline][STEPS]) for run in [means, *runs])
        print(f"{way:31}" + "".join(f"{loss:10.4f}{loss / base - 1:+8.2%}" for loss, base in cells))

    path = build / "gpt.svg"
    path.write_text(curves.draw(means, excess))
    print(f"\nThe chart is in {path}. docs/gpt.svg is a copy of it.")
    if worse := [way for way in means if "halfamp" in way and not abs(excess[way][STEPS]) <= TOLERANCE]:
        sys.exit(f"not within {TOLERANCE:.1%} of float32's loss: {'; '.join(worse)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
