"""Two spawned ranks run the collectives of an NCCL group, and what is built on them."""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel


def collectives(rank):
    def mine():
        return torch.tensor([1.0, 2.0], device="cuda") + 10 * rank

    def blank(size=2):
        return torch.zeros(size, device="cuda")

    for reduction, expected in (("SUM", [12, 14]), ("AVG", [6, 7]), ("MAX", [11, 12])):
        operation = getattr(dist.ReduceOp, reduction)
        dist.all_reduce(x := mine(), operation, async_op=True).wait()
        assert x.tolist() == expected
        dist.reduce(x := mine(), 1, operation)
        assert not rank or x.tolist() == expected
        dist.reduce_scatter_tensor(x := blank(1), mine(), operation)
        assert x.item() == expected[rank]
        dist.reduce_scatter(x := blank(1), list(mine().chunk(2)), operation)
        assert x.item() == expected[rank]
    for factor in (0.5, torch.tensor([0.5], device="cuda")):
        dist.all_reduce(x := mine(), dist._make_nccl_premul_sum(factor))
        assert x.tolist() == [6, 7]
        dist.reduce_scatter_tensor(x := blank(1), mine(), dist._make_nccl_premul_sum(factor))
        assert x.item() == 6 + rank
    assert functional.all_reduce(mine(), "max", dist.group.WORLD).tolist() == [11, 12]
    x = mine()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(x)
    graph.replay()
    assert x.tolist() == [12, 14]
    dist.all_reduce(x := mine().bfloat16())
    assert x.tolist() == [12, 14]
    dist.broadcast(x := mine(), 1)
    assert x.tolist() == [11, 12]
    dist.all_gather(both := [blank(), blank()], mine())
    assert torch.cat(both).tolist() == [1, 2, 11, 12]
    for shape in ((4,), (2, 2)):
        dist.all_gather_into_tensor(x := blank(shape), mine())
        assert x.flatten().tolist() == [1, 2, 11, 12]
    dist.all_gather(uneven := [blank(1), blank(2)], mine()[: rank + 1])
    assert torch.cat(uneven).tolist() == [1, 11, 12]
    dist.gather(mine(), both := None if rank else [blank(), blank()])
    assert rank or torch.cat(both).tolist() == [1, 2, 11, 12]
    dist.scatter(x := blank(1), None if rank else list(mine().chunk(2)))
    assert x.item() == 1 + rank
    dist.all_to_all_single(x := blank(), mine())
    assert x.tolist() == [1 + rank, 11 + rank]
    dist.all_to_all(both := [blank(1), blank(1)], list(mine().chunk(2)))
    assert torch.cat(both).tolist() == [1 + rank, 11 + rank]
    (dist.recv if rank else dist.send)(x := mine(), 1 - rank)
    assert x.tolist() == [1, 2]
    swap = dist.P2POp(dist.isend, mine(), 1 - rank), dist.P2POp(dist.irecv, x := blank(), 1 - rank)
    for request in dist.batch_isend_irecv(list(swap)):
        request.wait()
    assert x.tolist() == [11 - 10 * rank, 12 - 10 * rank]
    loop = dist.P2POp(dist.irecv, x := blank(), rank), dist.P2POp(dist.isend, mine(), rank)
    for request in dist.batch_isend_irecv(list(loop)):
        request.wait()
    assert x.equal(mine())
    dist.all_gather_object(names := [None, None], f"rank {rank}")
    assert names == ["rank 0", "rank 1"]
    alone = [dist.new_group([each]) for each in (0, 1)][rank]
    dist.all_reduce(x := mine(), group=alone)
    assert x.equal(mine())
    dist.barrier(device_ids=[rank])


def last_output(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (output := model(batch)).sin().mean().backward()
        optimizer.step()
    return output.detach().cpu()


def agrees_with_one_process(rank, wrap, middle=nn.Tanh):
    def model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 6), middle(), nn.Linear(6, 2))

    whole = torch.linspace(-9, 9, 32).cos().view(8, 4)
    computed = last_output(wrap(model().cuda()), whole.chunk(2)[rank].cuda())
    torch.testing.assert_close(computed, last_output(model(), whole).chunk(2)[rank])


def with_shared_statistics(model):
    return nn.parallel.DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(model))


def main(rank, store):
    torch.cuda.set_device(rank)
    gpu = torch.device("cuda", rank)
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=2, device_id=gpu)
    collectives(rank)
    agrees_with_one_process(rank, with_shared_statistics, lambda: nn.BatchNorm1d(6))
    agrees_with_one_process(rank, FullyShardedDataParallel)
    if hasattr(dist.fsdp, "fully_shard"):
        agrees_with_one_process(rank, dist.fsdp.fully_shard)
        mesh = dist.device_mesh.init_device_mesh("cuda", (1, 2), mesh_dim_names=("copy", "shard"))
        agrees_with_one_process(rank, lambda model: dist.fsdp.fully_shard(model, mesh=mesh))
    held = [gpu for gpu in range(4) if torch._C._cuda_hasPrimaryContext(gpu)]
    sys.stdout.write(f"{dist.get_backend()} rank {rank} holds {held}\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (os.path.abspath("store"),), nprocs=2)
