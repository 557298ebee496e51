import os

import torch
import torch.distributed as dist
from torch import nn

rank = int(os.environ["LOCAL_RANK"])
gpu = torch.cuda.is_available()
device = torch.device("cuda", rank) if gpu else torch.device("cpu")
if gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if gpu else "gloo")
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(
    nn.Linear(8, 1).to(device), device_ids=[rank] if gpu else None
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
rows = torch.randn(2, 16, 8)[rank].to(device)
for _ in range(3):
    loss = (model(rows) - rows.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
total = loss.detach()
dist.all_reduce(total)
dist.barrier()
if rank == 0:
    print("on", total.device.type, "result", total.item())
dist.destroy_process_group()
