"""Everything that patches the watched process."""
