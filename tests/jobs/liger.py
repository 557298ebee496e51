"""Liger's Triton kernels in bfloat16, forward and backward, or on the CPU torch's own layers."""

import torch
from torch.nn import functional

gpu = torch.cuda.is_available()
if gpu:
    from liger_kernel.transformers import functional as liger
device = "cuda" if gpu else "cpu"
torch.manual_seed(0)
x, gate, head = (torch.randn(16, 64).to(device, torch.bfloat16).requires_grad_() for _ in range(3))
weight = torch.rand(64).to(device, torch.bfloat16).requires_grad_()
targets = torch.randint(16, (16,)).to(device)
if gpu:
    # Their backward overwrites their inputs, so they are given copies.
    y = liger.liger_swiglu(gate * 1, liger.liger_rms_norm(x, weight, 1e-6))
    y = y + liger.liger_geglu(gate * 1, liger.liger_softmax(x) * 1)
    loss = liger.liger_fused_linear_cross_entropy(y, head, targets)
else:
    y = functional.silu(gate) * functional.rms_norm(x, [64], weight, 1e-6)
    y = y + functional.gelu(gate, approximate="tanh") * x.softmax(1)
    loss = functional.cross_entropy((y @ head.t()).float(), targets)
loss.backward()
total = loss + sum(tensor.grad.float().norm() for tensor in (x, gate, head, weight))
print("on", loss.device.type, "result", total.item())
