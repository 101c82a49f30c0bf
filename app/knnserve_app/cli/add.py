"""The `knnserve add` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from knnserve_app.cli import options
from knnserve_app.cli.labelled_tables import (
    ForceOption,
    LabelsOption,
    ReplaceOption,
    read_labelled_table,
)
from knnserve_app.cli.model_updates import guard_model_update, save_and_report_update
from knnserve_app.cli.output_files import read_input_restrictions, redirect_stdout_if_output
from knnserve_app.cli.quality_gate import enforce_gate_results, load_quality_gate

if TYPE_CHECKING:
    from knnserve.io import ReadOptions


@options.add_read_options
def add(
    model: options.ModelArgument,
    tables: Annotated[list[Path], typer.Argument(metavar="TABLE", help=options.TABLES_HELP)],
    labels: LabelsOption = None,
    replace: ReplaceOption = False,
    output: options.UpdateOutputOption = None,
    force: ForceOption = False,
    as_json: options.JsonOption = False,
    require: options.RequireOption = None,
    must_beat: options.MustBeatOption = None,
    *,
    read_options: "ReadOptions",
) -> None:
    """Evaluate a model on new labelled rows, then add them to its reference rows."""
    from knnserve.persistence.model_file import load
    from knnserve_app.cli.display import print_evaluation
    from knnserve_training.updates.row_addition import add_rows, read_and_evaluate_rows
    from knnserve_training.updates.row_replacement import complete_table

    output, inputs = output or model, [*tables, labels] if labels else tables
    with guard_model_update(model, output, inputs, force=force):
        gate, loaded_model = load_quality_gate(require, must_beat), load(model)
        table = read_labelled_table(loaded_model, tables, labels, read_options)
        if replace:
            table = complete_table(loaded_model.state, table)
        evaluate_gate = gate.build_evaluator(loaded_model.target, table)
        new_rows, evaluation = read_and_evaluate_rows(loaded_model, table)
        if not as_json:
            with redirect_stdout_if_output(output):
                print_evaluation(evaluation)
        enforce_gate_results(evaluate_gate(loaded_model, evaluation))
        updated = add_rows(loaded_model, new_rows, evaluation, force=force, replace_by_id=replace)
        updated.model.lineage.restrictions = read_input_restrictions([model, *inputs])
        verb = "Added or replaced" if replace else "Added"
        save_and_report_update(verb, updated, model, output, force=force, as_json=as_json)
