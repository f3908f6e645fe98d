"""What runs on the workers of a fan-out's activities."""
