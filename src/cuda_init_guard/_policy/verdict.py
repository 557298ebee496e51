"""The old home of these names, for `_process` and the pytest plugin."""

from cuda_init_guard._policy import Policy, check_baseline, judge, update_baseline

__all__ = ["Policy", "check_baseline", "judge", "update_baseline"]
