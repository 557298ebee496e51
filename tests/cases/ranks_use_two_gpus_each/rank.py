import os

import torch

rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(2 * rank)
stages = [torch.empty(8, device=f"cuda:{2 * rank + step}") for step in (0, 1)]
print(f"rank {rank} holds {[gpu for gpu in range(4) if torch._C._cuda_hasPrimaryContext(gpu)]}")
