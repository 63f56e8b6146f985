"""`tokenferry.observe`. The engine records; this starts it, and serves its alerts and metrics."""
