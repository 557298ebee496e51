"""A hand-written Triton kernel, as in Liger and Triton's tutorials."""

import torch
import triton
import triton.language as tl


@triton.jit
def square_plus_one(source, target, count, width: tl.constexpr):
    places = tl.program_id(0) * width + tl.arange(0, width)
    values = tl.load(source + places, mask=places < count)
    tl.store(target + places, values * values + 1, mask=places < count)


device = "cuda" if torch.cuda.is_available() else "cpu"
values = torch.linspace(0, 1, 100).to(device)
out = torch.empty_like(values)
if device == "cpu":
    out = values * values + 1
else:
    square_plus_one[(4,)](values, out, 100, width=32)
print(f"on {out.device.type} result {out.sum().item()}")
