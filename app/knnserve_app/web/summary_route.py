"""/page/summary: the model summary and feature descriptions from which the page is built."""

import json
from itertools import compress

import numpy as np
from fastapi import APIRouter, Response

from knnserve.inference.conformal import DEFAULT_COVERAGE
from knnserve.responses.json_schema import JsonObject
from knnserve_app.server.http.request_context import CurrentContext
from knnserve_app.server.loaded_model import LoadedModel
from knnserve_app.web.missing_values import describe_missing_treatments

_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}

router = APIRouter()


@router.get("/page/summary")
def get_page_summary(context: CurrentContext) -> Response:
    summary = context.loaded_model.get_or_compute(_build_summary) | {
        "has_index": context.catalog.default_model is None,
        "has_row_store": context.runtime.row_service is not None,
        "can_write": context.caller.can_write,
        "has_monitoring": context.loaded_model.drift_monitor is not None,
    }
    return create_page_response(summary)


def create_page_response(content: JsonObject) -> Response:
    """Return `content` as a JSON response that browsers neither cache nor sniff."""
    return Response(json.dumps(content), headers=_HEADERS, media_type="application/json")


def _build_summary(loaded_model: LoadedModel) -> JsonObject:
    from knnserve_training.evaluation.formatting import format_range_bounds
    from knnserve_training.report import render_summary
    from knnserve_training.report.card_summary import format_decision_threshold

    model, card = loaded_model.model, loaded_model.model.card
    default_sample = _build_default_sample(loaded_model)
    missing_treatments = describe_missing_treatments(model)
    return {
        "name": loaded_model.name,
        "version": loaded_model.version,
        "target": card["target"],
        "labels": model.labels,
        "classes": model.classes,
        "features": [
            {
                **entry,
                **missing_treatments.get(entry["name"], {}),
                "typical": default_sample[entry["name"]],
                "observed_text": "observed" in entry and format_range_bounds(entry["observed"], 5),
            }
            for entry in card["features"]
        ],
        "k": model.k,
        "decision": format_decision_threshold(card),
        "coverage": DEFAULT_COVERAGE,
        "abstention": card.get("abstention"),
        "exposes_rows": loaded_model.exposes_rows,
        "shown": list(model.state.display_columns) if loaded_model.exposes_rows else [],
        **render_summary(model, loaded_model.name)._asdict(),
    }


def _build_default_sample(loaded_model: LoadedModel) -> dict[str, object]:
    """Return the form's initial values: the example, with null for mostly missing features."""
    trained_values = loaded_model.model.trained_model.state.reference_values
    missing_fractions = np.isnan(trained_values).mean(axis=0)
    is_mostly_missing = loaded_model.model.schema.reduce_to_features(missing_fractions) > 0.5
    if is_mostly_missing.all():  # A sample with only missing values would be rejected.
        return loaded_model.example_sample
    return loaded_model.example_sample | dict.fromkeys(
        compress(loaded_model.example_sample, is_mostly_missing)
    )
