"""What every feature stands on: per-run state, cancellation, waiting and budgets."""
