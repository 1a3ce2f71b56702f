"""peer.py RANK FOLDER: times PyTorch's all-reduce, clip and ZeroRedundancyOptimizer on gloo, as one of two ranks."""

import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

W = 768
LAYER = [W, W, 3 * W * W, 3 * W, W * W, W, W, W, 4 * W * W, 4 * W, 4 * W * W, W]
SIZES = [50257 * W, 1024 * W, *LAYER * 12, W, W]

torch.set_num_threads(1)
dist.init_process_group("gloo", init_method=f"file://{sys.argv[2]}/store", rank=int(sys.argv[1]), world_size=2)
# As fast as PyTorch gets: flat buffers both ways, and the fused kernel.
gradients = torch.empty(sum(SIZES))
parameters = [torch.nn.Parameter(torch.full((size,), 0.5)) for size in SIZES]
for parameter, gradient in zip(parameters, gradients.split(SIZES), strict=True):
    parameter.grad = gradient
optimizer = ZeroRedundancyOptimizer(parameters, torch.optim.AdamW, parameters_as_bucket_view=True, fused=True)

times = []
for _ in range(8):
    gradients.uniform_(-1, 1)
    dist.barrier()
    start = time.perf_counter()
    dist.all_reduce(gradients)
    torch.nn.utils.clip_grad_norm_(parameters, 1.0)
    optimizer.step()
    times.append(time.perf_counter() - start)
print(statistics.median(times[1:]))
dist.destroy_process_group()
