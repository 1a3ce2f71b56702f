"""Measures a sharded step on two ranks of one thread, against PyTorch and against bare collectives and loops."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

# Everything stays on this machine: shared memory for MPI, and the loopback for gloo.
LOCAL = os.environ | {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_plm": "isolated",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
}


def pytorch_seconds() -> float:
    with tempfile.TemporaryDirectory() as folder:
        commands = [[sys.executable, str(Path(__file__).with_name("peer.py")), rank, folder] for rank in "01"]
        ranks = [subprocess.Popen(command, env=LOCAL, stdout=subprocess.PIPE, text=True) for command in commands]
        return max(float(rank.communicate()[0].split()[-1]) for rank in ranks)


output = subprocess.check_output(["mpirun", "-n", "2", Path(sys.argv[1]) / "sharded"], env=LOCAL, text=True)
peer = pytorch_seconds()
print("\nGPT-2 small with AdamW on two ranks of one thread: sum, check, clip, step and gather.\n")
print("| | halfamp | bare collectives and loops | share of their speed | PyTorch on gloo | times its speed |")
print("| --- | --- | --- | --- | --- | --- |")
for name, *times in map(str.split, output.splitlines()):
    ours, bare = map(float, times)
    against = f"{1000 * peer:.0f} ms | {peer / ours:.1f}" if name == "float32" else " | "
    print(f"| {name} | {1000 * ours:.0f} ms | {1000 * bare:.0f} ms | {bare / ours:.0%} | {against} |")
