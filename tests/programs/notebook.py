"""Runs each argument as a cell in a real Jupyter kernel, and prints what the cells show."""

import sys

from jupyter_client import KernelManager

manager = KernelManager(ip="127.0.0.1")
manager.start_kernel()
client = manager.client()
client.start_channels()
try:
    client.wait_for_ready(timeout=60)
    for cell in sys.argv[1:]:
        client.execute_interactive(
            cell, timeout=120, output_hook=lambda m: print(m["content"].get("text", ""), end="")
        )
finally:
    client.stop_channels()
    manager.shutdown_kernel(now=True)
