"""What starts other processes: `check`, `doctor`, and the environment for `run`."""
