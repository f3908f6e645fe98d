"""Running one job over many items."""
