"""Drift detection on tables and prediction logs, with the statistics of `knnserve.drift`."""
