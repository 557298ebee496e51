"""An engine that picks its GPU at start-up, too late to have any effect."""

import os

import model
import torch

os.environ["CUDA_VISIBLE_DEVICES"] = "2"
torch.cuda.init()
print(f"serving {model.NAME}: asked for 1 GPU, got {torch.cuda.device_count()}")
