"""The HTTP layer: connections, the fast path, query validation and the scoring route class."""
