"""FlexAttention with a causal mask, compiled on a GPU, as torchtitan's attention is."""

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
query = torch.randn(1, 2, 128, 16).to(device).requires_grad_(device == "cuda")
mask = create_block_mask(
    lambda _b, _h, row, column: row >= column, None, None, 128, 128, device=device
)
attend = torch.compile(flex_attention) if device == "cuda" else flex_attention
loss = attend(query, query, query, block_mask=mask).square().mean()
if device == "cuda":  # The CPU has no backward for it.
    loss.backward()
print(f"on {loss.device.type} result {loss.item()}")
