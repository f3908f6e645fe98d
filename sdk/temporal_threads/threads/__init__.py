"""The tree of threads: spawning them, their scopes, waiting for them, and interrupts."""
