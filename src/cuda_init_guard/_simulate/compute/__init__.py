"""Makes a CUDA build of torch compute: each CUDA kernel is replaced by its twin for the CPU."""

import sys
from typing import Any

# Imported only once torch has loaded, and never the reason that it loads.
torch: Any = sys.modules["torch"]
