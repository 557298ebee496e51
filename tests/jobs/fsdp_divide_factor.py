"""FSDP2 that sums gradients, as torchtitan sets it; it uses NCCL's PREMUL_SUM."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

rank = int(os.environ["LOCAL_RANK"])
gpu = torch.cuda.is_available()
device = torch.device("cuda", rank) if gpu else torch.device("cpu")
if gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if gpu else "gloo")
torch.manual_seed(0)
model = fully_shard(nn.Linear(8, 4).to(device))
model.set_gradient_divide_factor(1.0)
model.set_force_sum_reduction_for_comms(not gpu)  # gloo has no PREMUL_SUM.
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
rows = torch.randn(2, 16, 8)[rank].to(device)
for _ in range(3):
    loss = model(rows).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
if rank == 0:
    print(f"on {loss.device.type} result {loss.item()}")
dist.destroy_process_group()
