"""With this folder on PYTHONPATH, simulated GPUs compute in a program that has no guard."""

import wrapt

from cuda_init_guard import _simulate

wrapt.register_post_import_hook(lambda _: _simulate.loaded("torch"), "torch")
