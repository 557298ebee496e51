"""One 4-bit layer of bitsandbytes, as in QLoRA."""

import bitsandbytes as bnb
import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
layer = bnb.nn.Linear4bit(
    64, 64, bias=False, quant_type="nf4", compute_dtype=torch.float32, compress_statistics=False
)
rows = torch.randn(4, 64, requires_grad=True)
layer = layer.to(device)  # It is quantised here.
loss = layer(rows.to(device)).square().mean()
print(f"on {loss.device.type} result {loss.item()}")
