"""One armed process, from start to exit."""
