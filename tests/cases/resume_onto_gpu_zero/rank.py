import os

import checkpoint
import torch

rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
state = torch.load(checkpoint.saved_on_gpu_zero())  # culprit: stray-context
print(f"rank {rank} holds {[gpu for gpu in range(4) if torch._C._cuda_hasPrimaryContext(gpu)]}")
