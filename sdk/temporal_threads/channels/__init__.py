"""Go's channels, select and wait group, within one workflow run."""
