"""The same mistake under `torchrun --nproc-per-node=2`: both ranks land on GPU 0."""

import os

import model
import torch

rank = os.environ["LOCAL_RANK"]
os.environ["CUDA_VISIBLE_DEVICES"] = rank
weights = torch.empty(8, device="cuda")
print(f"rank {rank} trains {model.NAME}: asked for 1 GPU, got {torch.cuda.device_count()}")
