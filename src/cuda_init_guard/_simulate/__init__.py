"""Stand-in GPUs: a C driver for every process, and Python answers for a CPU-only torch."""
