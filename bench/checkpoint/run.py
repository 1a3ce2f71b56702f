"""Measures checkpoints against a plain write and read, on the disk of the build folder."""

import subprocess
import sys
import tempfile
from pathlib import Path

with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
    subprocess.run([Path(sys.argv[1]) / "checkpoint", folder], check=True)
