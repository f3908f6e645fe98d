"""What a workflow records about its threads and locks. This runs in the workflow."""
