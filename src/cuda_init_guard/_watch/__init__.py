"""Hooks on Python itself: imports, the environment, the window and the exit status."""
