"""One FastAPI router for each concern. The native scoring routes are in `predictions`."""
