"""Runs the NCCL tests that torch's wheel ships, in two ranks that stay alive. Start with torchrun.

Usage: torch_suite.py PATTERN. It prints one line for each rank and test.
"""

import datetime
import os
import re
import sys
import unittest

import torch.distributed as dist

os.environ |= {"BACKEND": "nccl", "TEMP_DIR": os.getcwd()}
from torch.testing._internal.distributed import distributed_test as suite

RANK = int(os.environ["RANK"])


class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def _barrier(self, *_args, **_kwargs):
        pass  # The suite's own counts its calls, and would stay out of step after one failure.

    def call_dist_op(self, *args, **kwargs):
        # The profiler shows gloo's events, and not NCCL's.
        super().call_dist_op(*args, **kwargs | {"expect_event": False})


for name in filter(re.compile(f"test_({sys.argv[1]})").match, dir(Tests)):
    if getattr(getattr(Tests, name), "__unittest_skip__", False):
        continue
    test = Tests(name)
    test.rank, test.file_name = RANK, os.path.abspath(name)
    patience = datetime.timedelta(seconds=60)
    dist.init_process_group("nccl", test.init_method, patience, world_size=2, rank=RANK)
    suite.torch.manual_seed(0)
    suite.torch.cuda.set_device(0)
    try:
        getattr(Tests, name)(test)
        outcome = "passed"
    except (unittest.SkipTest, SystemExit):
        outcome = "skipped"
    except Exception as error:
        outcome = f"failed {error!r:.300}"
    sys.stdout.write(f"{name} {outcome}\n")
    sys.stdout.flush()
    if dist.is_initialized():
        dist.destroy_process_group()
