"""The source of a small job, whose ranks are forked so that torch is imported once."""

_JOB = """
import os, sys, threading, torch, torch.distributed as dist
def held(): return [g for g in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(g)]
def join(backend="nccl", **options):
    group = f"file://{{os.getcwd()}}/group-{{os.getppid()}}"
    dist.init_process_group(backend, group, rank=int(os.environ["RANK"]), world_size=RANKS, **options)
def work(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(RANKS))
    {}
RANKS = 2
together = torch.multiprocessing.get_context("fork").Barrier(RANKS)
torch.multiprocessing.start_processes(work, nprocs=RANKS, start_method="fork")
print("works")
"""  # noqa: E501


def job(*lines):
    """Each rank runs `lines`, the first of which is line 8."""
    return _JOB.format("\n    ".join(lines))
