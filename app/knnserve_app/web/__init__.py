"""The model's web page and the API docs: public static files and access-controlled data routes."""

from fastapi import APIRouter

from knnserve_app.web import monitoring_route, projection, static_routes, summary_route

router = APIRouter(include_in_schema=False)
router.include_router(static_routes.router)
router.include_router(summary_route.router)
router.include_router(projection.router)
router.include_router(monitoring_route.router)
