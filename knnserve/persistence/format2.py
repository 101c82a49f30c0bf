"""The reader of format 2, which release 0.2 wrote.

Its arrays, texts and checksum are those of format 3, so only the header is upgraded. Each key that
format 3 adds is given the value that reproduces the behaviour of release 0.2.
"""

from collections.abc import Mapping
from typing import Any

from knnserve.card import Card
from knnserve.inference.state import ModelState
from knnserve.persistence import format3

_COMMON_FEATURE_KEYS = ("name", "usual", "nullable")
# Format 2 identifies these only by the text that release 0.2 wrote. Never reword them.
_UPDATE_NOTE_PREFIXES = ("Since training, ", "Retraining is due: ")
_RETRAINING_REASON_CODES = {
    "its space was learned without one of its classes": "new_class",
    "over 25% of its rows have changed": "changed_rows",
    "over 5% of its rows have a category that is new to it": "new_categories",
    "it did clearly worse on added rows than on its test rows": "degraded_score",
}


def read_payload(payload: Mapping[str, Any]) -> tuple[ModelState, Card]:
    """Decode a payload of format 2."""
    return format3.decode_payload(_upgrade_header(format3.read_header(payload)), payload)


def _upgrade_header(header: dict[str, Any]) -> dict[str, Any]:
    definition = header["definition"]
    upgraded_definition = definition | {
        "features": [_upgrade_feature(feature) for feature in definition["features"]],
        "vote": definition["vote"] | {"cost": None, "is_threshold_tuned": False},
        "markers": definition["markers"] | {"not_gap": [], "header_cells": []},
        "max_error": None,
        "outlier_rate": 0.01,
    }
    return header | {
        "definition": upgraded_definition,
        "kept": [spec | {"dates": _upgrade_date_format(spec["dates"])} for spec in header["kept"]],
        "history": _infer_history(header["card"]),
    }


def _infer_history(card: dict[str, Any]) -> dict[str, Any]:
    """Reconstruct the update history, as far as possible, from the text of `card`."""
    reasons = card["updates"]["retraining_due"] if "updates" in card else []
    return {
        "first_unfitted_row": None,
        "additions": [],
        "suspended_threshold": None,
        "retraining_reasons": [_RETRAINING_REASON_CODES[reason] for reason in reasons],
        "update_notes": [note for note in card["notes"] if note.startswith(_UPDATE_NOTE_PREFIXES)],
        "row_notes": [],
        "training": None,
    }


def _upgrade_feature(feature: dict[str, Any]) -> dict[str, Any]:
    """Infer the type of `feature`, which in format 2 has the keys of every type."""

    def select_keys(*keys: str) -> dict[str, Any]:
        return {key: feature[key] for key in (*_COMMON_FEATURE_KEYS, *keys)}

    if feature["categories"]:
        return {"type": "categorical", **select_keys("tolerates", "categories")}
    if feature["dates"]:
        date_format = _upgrade_date_format(feature["dates"])
        return {
            "type": "datetime",
            "dates": date_format,
            **select_keys("tolerates", "observed", "parts"),
        }
    return {"type": "numeric", **select_keys("tolerates", "observed", "limits", "margin", "years")}


def _upgrade_date_format(date_format: dict[str, Any] | None) -> dict[str, Any] | None:
    return None if date_format is None else date_format | {"time_zone": None, "first_year": 1969}
