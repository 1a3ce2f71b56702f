"""data_parallel.py MPIRUN EXAMPLE: a run stops on two ranks, resumes on three, and reaches the demo's accuracy."""

import re
import subprocess
import sys
import tempfile


def run(ranks: int, *arguments: str) -> str:
    """Returns the report that every rank has given."""
    output = subprocess.check_output([sys.argv[1], "-n", str(ranks), sys.argv[2], *arguments], text=True)
    print(output)
    reports = dict(re.findall(rf"rank (\d) of {ranks}: (.*)", output))
    assert len(reports) == ranks and len(set(reports.values())) == 1
    return str(reports["0"])


with tempfile.TemporaryDirectory() as folder:
    checkpoint = ["--checkpoint", f"{folder}/run.safetensors"]
    assert run(2, *checkpoint, "--stop-at", "200").startswith("steps 0 to 200,")
    report = run(3, *checkpoint)
assert report.startswith("steps 200 to ")
assert float(re.findall(r"accuracy (\S+)%", report)[0]) >= 86
assert " 0 skipped" not in report or "generated" in report
