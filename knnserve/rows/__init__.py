"""Changes to the reference rows of a loaded model."""
