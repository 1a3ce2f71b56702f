"""Measures FP8 quantizing, of one copy and of both, against PyTorch and the memory limit."""

import json
import subprocess
import sys
import timeit
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch

SIDE = 8192


def seconds_of(work: Callable[[], object]) -> float:
    return median(timeit.repeat(work, number=1, repeat=6)[1:])


def pytorch_seconds() -> dict[int, float]:
    """Its fastest forms, into buffers that exist. The product is left in bfloat16, which rounds twice."""
    source = torch.randn(SIDE // 64, SIDE).bfloat16().repeat(64, 1)
    product = torch.empty_like(source)
    target, transposed = (torch.empty(SIDE, SIDE, dtype=torch.float8_e4m3fn) for _ in range(2))

    def quantize() -> None:
        low, high = torch.aminmax(source)
        torch.maximum(-low, high)
        target.copy_(torch.mul(source, 100.0, out=product).clamp_(-448, 448))

    def cast_and_transpose() -> None:
        transposed.view(torch.uint8).copy_(target.copy_(source).view(torch.uint8).T)

    return {1: seconds_of(quantize), 2: seconds_of(cast_and_transpose)}


def main() -> None:
    output = subprocess.run([Path(sys.argv[1]) / "fp8", str(SIDE)], stdout=subprocess.PIPE, check=True).stdout
    peer = pytorch_seconds()
    print(f"\nA bfloat16 matrix of {SIDE} by {SIDE} to E4M3, on {torch.get_num_threads()} CPU threads.")
    print(f"PyTorch {torch.__version__} takes {peer[1] * 1e3:.0f} ms for amax, multiply, clamp and cast,", end=" ")
    print(f"and {peer[2] * 1e3:.0f} ms for a bare cast and a transposed copy.\n")
    print("| instructions | copies | bare loop | delayed | share | times PyTorch | current | MXFP8 | share |")
    print("| --- " * 9 + "|")
    for row in map(json.loads, output.splitlines()):
        ms = {name: f"{row[name] * 1e3:.1f} ms" for name in ("limit", "delayed", "current", "blocks")}
        print(f"| {row['set']} | {'flat' if row['copies'] == 1 else 'both'} | {ms['limit']} | {ms['delayed']}", end=" ")
        print(f"| {row['limit'] / row['delayed']:.0%} | {peer[row['copies']] / row['delayed']:.1f}", end=" ")
        print(f"| {ms['current']} | {ms['blocks']} | {row['limit'] / row['blocks']:.0%} |")


if __name__ == "__main__":
    main()
