"""The compiled parts of a training step. Matrices are float32 and C-contiguous."""
