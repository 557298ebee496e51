"""Two ranks train, and go back to the best weights. From then on rank 1 also fills GPU 0.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 train.py
"""

import os

import torch
import torch.distributed as dist

rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
rows = torch.randn(2, 64, 8)[rank].cuda()

for step in range(1, 21):
    loss = (model(rows) - rows.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0 and step % 10 == 0:
        print(f"step {step}: loss {loss.item():.4f}", flush=True)
        torch.save(model.state_dict(), "best.pt")

dist.barrier()
model.load_state_dict(torch.load("best.pt"))  # Saved from GPU 0, so loaded onto GPU 0.
dist.barrier()
if rank == 0:
    os.remove("best.pt")
else:
    print(f"rank 1 has {torch.cuda.memory_reserved(0) >> 20} MiB on GPU 0", flush=True)
dist.destroy_process_group()
