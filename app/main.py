"""`uvicorn --factory app.main:create_app`, in the checkout and the image."""

from knnserve_app.application import create_app

__all__ = ["create_app"]
