"""For each device list on standard input, prints the stateless count and torch's."""

import json
import os
import sys
import warnings

import torch

from cuda_init_guard import stateless


def torchs_count():
    if (count := torch.cuda._device_count_nvml()) >= 0:
        return count
    # Where NVML gives up, device_count() starts the driver.
    if not os.fork():
        os._exit(torch.cuda.device_count())
    return os.waitstatus_to_exitcode(os.wait()[1])


warnings.simplefilter("ignore")
ours, torchs = [], []
for listed in json.load(sys.stdin):
    os.environ["CUDA_VISIBLE_DEVICES"] = listed
    ours.append(stateless.device_count())
    torchs.append(torchs_count())
print(json.dumps([ours, torchs]))
