"""Every decision that a lock makes. Nothing here does I/O or reads a clock."""
