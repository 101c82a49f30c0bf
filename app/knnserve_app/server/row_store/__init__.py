"""The server's side of `/rows`: it commits row changes, and applies them to the served models."""
