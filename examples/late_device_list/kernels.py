import torch

FAST = torch.cuda.is_available()
