"""Training a model again from its own rows and recorded options."""
