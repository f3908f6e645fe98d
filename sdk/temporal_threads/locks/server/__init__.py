"""The lock task queue's worker, and the workflows and activities that it runs."""
