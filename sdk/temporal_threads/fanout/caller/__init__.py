"""The part of a fan-out that runs in the user's workflow. Start reading at ``call``."""
