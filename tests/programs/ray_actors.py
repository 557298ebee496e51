"""Two Ray actors import a library under an empty device list, and set the list later.

By default ray.init() contacts cloud metadata addresses and outside hosts, even with usage
statistics off. Every setting below is needed to stop that, and the namespace makes sure.
"""

import os
import socket
import sys
import tempfile
from pathlib import Path

assert [name for _, name in socket.if_nameindex()] == ["lo"], "start it through loopback_only.py"
scratch = tempfile.TemporaryDirectory(prefix="ray")  # Short: Ray keeps its sockets there.
Path(scratch.name, "ray_bootstrap_config.yaml").write_text("{}")
os.environ |= {
    "HOME": scratch.name,
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",  # num_gpus=0 gives an empty list, as in older Ray.
}

import ray  # noqa: E402


@ray.remote(num_gpus=0)
class Worker:
    def start(self):
        import engine

        return engine.start()


mode = sys.argv[2] if sys.argv[2:] else "warn"
guard = {"CUDA_INIT_GUARD": mode, "CUDA_INIT_GUARD_JOURNAL": sys.argv[1]}
ray.init(
    address="local",
    num_cpus=2,
    num_gpus=2,
    resources={"TPU": 0},
    include_dashboard=False,
    object_store_memory=100 << 20,
    runtime_env={"env_vars": guard | {"PYTHONPATH": os.getcwd()}},
    _temp_dir=scratch.name,
)
try:
    print(ray.get([Worker.remote().start.remote() for _ in range(2)], timeout=120))
finally:
    ray.shutdown()
