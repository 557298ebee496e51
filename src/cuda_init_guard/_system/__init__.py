"""Leaves that know nothing of rules: stacks, files, distributions and the machine."""
