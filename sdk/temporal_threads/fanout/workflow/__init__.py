"""The child workflow that runs one fan-out. Start reading at ``coordinator``."""
