"""A small GPT, compiled and then wrapped in DDP, with a fused optimiser, as nanoGPT does it."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(32, 16), nn.Embedding(8, 16)
        self.attend = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 48))
        self.mix = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))

    def forward(self, tokens, targets):
        x = self.words(tokens) + self.places(torch.arange(8, device=tokens.device))
        heads = self.attend(x).view(-1, 8, 3, 2, 8).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + attended.transpose(1, 2).flatten(2)
        scores = functional.linear(x + self.mix(x), self.words.weight)
        return functional.cross_entropy(scores.flatten(0, 1), targets.flatten())


rank = int(os.environ["LOCAL_RANK"])
gpu = torch.cuda.is_available()
device = torch.device("cuda", rank) if gpu else torch.device("cpu")
if gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if gpu else "gloo")
torch.manual_seed(0)
model = Gpt().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=gpu)
model = nn.parallel.DistributedDataParallel(torch.compile(model) if gpu else model)
text = torch.randint(32, (2, 4, 9))[rank].to(device)
for _ in range(4):
    loss = model(text[:, :-1], text[:, 1:])
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
if rank == 0:
    print("on", loss.device.type, "result", loss.item())
dist.destroy_process_group()
