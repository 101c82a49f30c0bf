"""A model's provenance: how it was trained, and the model and row store that it derives from."""

from datetime import UTC, datetime
from importlib.metadata import version

from knnserve.card import Card, Provenance


def create_provenance(options: dict[str, object] | None, data_sha256: str | None) -> Provenance:
    """Return the provenance of a model that is created now and starts a lineage."""
    return {
        "created_at": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "knnserve_version": version("knnserve"),
        "options": options,
        "data_sha256": data_sha256,
        "parent_version": None,
        "origin": (data_sha256 or "")[:12],
        "row_ranges": [],
        "row_store": None,
    }


def derive_provenance(parent_card: Card, model_version: str, next_row_number: int) -> Provenance:
    """Return the provenance of a model that is created now from the model with `parent_card`."""
    parent = parent_card.get("provenance") or create_provenance(None, None)
    row_ranges = parent["row_ranges"].copy()
    if next_row_number > (first_row_number := get_next_row_number(parent_card)):
        row_ranges.append({"first_row": first_row_number, "version": model_version})
    return {
        **create_provenance(parent["options"], parent["data_sha256"]),
        "parent_version": parent_card["version"],
        "origin": get_origin(parent_card),
        "row_ranges": row_ranges,
        "row_store": parent["row_store"],
    }


def get_origin(card: Card) -> str:
    """Return the ID of the model's lineage, which all models derived from it share."""
    return card["provenance"]["origin"] if "provenance" in card else card["version"]


def get_row_number_scope(card: Card, row_number: int) -> str:
    """Return an ID that two models share if `row_number` names the same row in both.

    The origin is not enough, because two updates of one model assign the same new numbers.
    """
    for row_range in reversed(card["provenance"]["row_ranges"] if "provenance" in card else []):
        if row_number >= row_range["first_row"]:
            return f"{get_origin(card)}-{row_range['version']}"
    return get_origin(card)


def get_absorbed_revision(card: Card, store_id: str) -> int:
    """Return the last revision of row store `store_id` that the model was trained on, or 0."""
    absorbed = card["provenance"]["row_store"] if "provenance" in card else None
    return absorbed["revision"] if absorbed and absorbed["id"] == store_id else 0


def get_next_row_number(card: Card) -> int:
    """Return the lowest row number that the model's lineage has never used."""
    if "updates" in card:
        return card["updates"]["next_row"]
    return card["rows"]["total"] + card["data"]["unlabelled_rows"]


def is_same_card(first: Card, second: Card) -> bool:
    """Return whether two cards are equal apart from their creation times."""
    if "provenance" in first and "provenance" in second:
        created_at = second["provenance"]["created_at"]
        first = {**first, "provenance": {**first["provenance"], "created_at": created_at}}
    return first == second
