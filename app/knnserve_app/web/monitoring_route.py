"""/page/monitoring: the live drift report, rendered for the page's Monitoring section."""

from fastapi import APIRouter, Response

from knnserve_app.server.http.request_context import CurrentContext
from knnserve_app.server.routes.drift import build_live_report
from knnserve_app.web.summary_route import create_page_response

router = APIRouter()


@router.get("/page/monitoring")
def get_page_monitoring(context: CurrentContext) -> Response:
    from knnserve_training.report import render_drift

    report = build_live_report(context.loaded_model)
    return create_page_response(
        {
            "rows": report["rows"],
            "window_seconds": report["window_seconds"],
            "rejected": report["rejected"],
            "html": render_drift(report),
        }
    )
