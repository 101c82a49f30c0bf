"""Drift detection and score estimation without labels, from counts that can be summed."""
