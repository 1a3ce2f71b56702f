"""Prints torch_reference.txt: 200 steps of PyTorch's scaler, clipping and optimizers, for peer_cases.hpp."""

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

TENSORS, SIZE, STEPS = 9, 21, 200

OPTIMIZERS = {
    "adamw": lambda groups: torch.optim.AdamW(groups),
    "adam": lambda groups: torch.optim.Adam(groups, betas=(0.8, 0.95), eps=1e-3, weight_decay=0.1),
    "sgd": lambda groups: torch.optim.SGD(groups, dampening=0.5, weight_decay=0.1),
    "damped": lambda groups: torch.optim.SGD(groups, momentum=0.9, dampening=0.25, weight_decay=0.1),
    "nesterov": lambda groups: torch.optim.SGD(groups, momentum=0.8, nesterov=True),
}


def draw(step, tensor):
    """Whole numbers of 128ths, which every element type holds exactly."""
    cells = [(step * TENSORS + tensor) * SIZE + i for i in range(SIZE)]
    return torch.tensor([((cell * cell * 2654435761) % 2**32 >> 8) % 255 - 127 for cell in cells]) / 128


def run(name, make):
    weights = [draw(STEPS, tensor).requires_grad_() for tensor in range(TENSORS)]
    groups = [{"params": [weight]} for weight in weights]
    groups[1]["weight_decay"] = 0
    optimizer = make(groups)
    scaler = torch.amp.GradScaler("cpu", init_scale=64, growth_interval=9)
    scales, skipped = [], []
    for step in range(STEPS):
        for tensor, group in enumerate(optimizer.param_groups):
            group["lr"] = 0.02 * (1 - step / 250) * (0.5 if tensor == 2 else 1)
        optimizer.zero_grad()
        size = 1 if step % 3 == 0 else 1 / 16
        scaler.scale(
            sum((weight * draw(step, tensor) * size).sum() for tensor, weight in enumerate(weights))
        ).backward()
        if step % 23 in (0, 11):
            weights[step % TENSORS].grad[step % SIZE] = float("inf")
        before = weights[0].detach().clone()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        scaler.step(optimizer)
        scaler.update()
        skipped.append("x" if torch.equal(before, weights[0]) else ".")
        scales.append(f"{scaler.get_scale():g}")
    print(name, "".join(skipped), *scales, *(f"{value:.9g}" for value in torch.cat(weights).tolist()))


def run_trainer() -> None:
    """Two groups under schedules, a tensor that is frozen for a while, three micro-batches and an average."""
    weights = torch.nn.ParameterList([draw(STEPS, tensor) for tensor in range(4)])
    optimizer = torch.optim.AdamW(
        [{"params": list(weights)[:2], "weight_decay": 0.1}, {"params": list(weights)[2:], "weight_decay": 0}]
    )
    average = AveragedModel(weights, multi_avg_fn=get_ema_multi_avg_fn(0.98))
    average.update_parameters(weights)
    for step in range(STEPS):
        first, second = optimizer.param_groups
        first.update(lr=0.02 * (1 - step / 250), betas=(0.95 - step / 2000, 0.999))
        second.update(lr=0.001 + step / 20000, betas=(0.8 + step / 2000, 0.95))
        weights[1].requires_grad_(not 50 <= step < 120)
        optimizer.zero_grad()
        for batch in range(3):
            torch.cat([weight * draw(3 * step + batch, i) for i, weight in enumerate(weights)]).sum().div(3).backward()
        torch.nn.utils.clip_grad_norm_(weights, 3.0)
        optimizer.step()
        average.update_parameters(weights)
    print("trainer", *(f"{value:.9g}" for value in torch.cat([*weights, *average.parameters()]).tolist()))


print(f"# Made by make_reference.py with PyTorch {torch.__version__}.")
print("# A line: the optimizer, the steps (x skipped), the scale after each step, and the weights at the end.")
for item in OPTIMIZERS.items():
    run(*item)
print("# The last line: the weights at the end, and their average.")
run_trainer()
