"""Variables that a thread shares with its descendants."""
