"""Plain records, which every layer above shares."""
