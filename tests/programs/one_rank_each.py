"""Two forked ranks that never call set_device, first on a GPU each and then on the same one."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn


def say(rank, text):
    sys.stdout.write(f"rank {rank} {text}\n")
    sys.stdout.flush()


def holds():
    return [gpu for gpu in range(4) if torch._C._cuda_hasPrimaryContext(gpu)]


def attempt(rank, name, work):
    try:
        work()
        say(rank, f"{name}: ran")
    except dist.DistBackendError as error:
        say(rank, f"{name}: {' '.join(str(error).splitlines()[1:])}")


def main(rank):
    def join(name, **options):
        store = f"file://{os.path.abspath(name)}"
        dist.init_process_group("nccl", store, rank=rank, world_size=2, **options)

    gpu = torch.device("cuda", rank + 1)
    join("apart", device_id=gpu)
    say(rank, f"joined and holds {holds()}")
    dist.all_reduce(total := torch.ones(1, device=gpu))
    dist.barrier()
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).to(gpu))
    model(total).backward()
    say(rank, f"trained and holds {holds()}")
    dist.destroy_process_group()

    join("together")
    same = torch.ones(1, device="cuda:3")
    attempt(rank, "all_reduce", lambda: dist.all_reduce(same))
    attempt(rank, "DDP", lambda: nn.parallel.DistributedDataParallel(nn.Linear(1, 1).cuda(3)))
    attempt(rank, "gloo", lambda: dist.all_reduce(same, group=dist.new_group(backend="gloo")))
    os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
    attempt(rank, "allowed", lambda: dist.all_reduce(same))
    say(rank, f"summed {same.item()}")
    dist.destroy_process_group()


torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
