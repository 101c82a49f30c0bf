"""Locking, saving and reporting, shared by the commands that update a model file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from knnserve.utils.atomic_write import check_writable, is_same_file, is_stream
from knnserve.utils.text_normalization import format_count
from knnserve_app.cli.output_files import (
    check_model_overwrite,
    check_output_is_not_input,
    lock_output,
    redirect_stdout_if_output,
)
from knnserve_app.cli.quality_gate import check_not_replacing_better_model
from knnserve_app.console import stderr_console

if TYPE_CHECKING:
    from knnserve_training.updates.model_version import Updated


@contextmanager
def guard_model_update(
    model: Path, output: Path, tables: list[Path], *, force: bool
) -> Iterator[None]:
    """Validate the output path, then lock it so that concurrent updates apply in sequence."""
    check_output_is_not_input(output, dict.fromkeys(tables, "table"))
    if model.exists():
        check_writable(output)
    if not force and not is_same_file(model, output):
        check_model_overwrite(output, is_builtin_model=False)
    with lock_output(output):
        yield


def save_and_report_update(
    verb: str, updated: "Updated", model: Path, output: Path, *, force: bool, as_json: bool
) -> None:
    """Save `updated` to `output` and print the result. It starts with `verb`, such as "Added"."""
    from knnserve_app.cli.display import print_notes

    if not force and not is_same_file(model, output):
        check_not_replacing_better_model(output, updated.model)
    updated.save(output)
    card, row_count = updated.card, len(updated.rows)
    with redirect_stdout_if_output(output):
        if as_json:
            result = {
                "name": card["name"],
                "version": card["version"],
                "rows": updated.rows,
                "reference": card["rows"]["reference"],
                "evaluation": updated.evaluation,
                "retraining_due": updated.retraining_due,
                "notes": updated.notes,
            }
            print(json.dumps(result, indent=2))
        else:
            print(
                f"{verb} {format_count(row_count, 'row')}. Version {card['version']} has "
                f"{card['rows']['reference']:,} reference rows."
            )
            print_notes(updated.notes)
    if not is_stream(output):
        stderr_console.print(f"Saved {output}.")
