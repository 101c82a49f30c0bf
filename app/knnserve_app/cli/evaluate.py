"""The `knnserve evaluate` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from knnserve_app.cli import options
from knnserve_app.cli.labelled_tables import LabelsOption, read_labelled_table
from knnserve_app.cli.quality_gate import enforce_gate_results, load_quality_gate

if TYPE_CHECKING:
    from knnserve.io import ReadOptions


@options.add_read_options
def evaluate(
    model: options.ModelArgument,
    tables: Annotated[list[Path], typer.Argument(metavar="TABLE", help=options.TABLES_HELP)],
    labels: LabelsOption = None,
    by: Annotated[
        str | None,
        typer.Option("--by", metavar="COL", help="Also score each value of this column."),
    ] = None,
    as_json: options.JsonOption = False,
    max_error: options.MaxErrorOption = None,
    outlier_rate: options.OutlierRateOption = None,
    require: options.RequireOption = None,
    must_beat: options.MustBeatOption = None,
    *,
    read_options: "ReadOptions",
) -> None:
    """Evaluate a model on labelled rows that it was not trained on."""
    from knnserve.persistence.model_file import load
    from knnserve_app.cli.display import print_evaluation, print_result
    from knnserve_training.evaluation.table_evaluation import evaluate_table

    gate, loaded_model = load_quality_gate(require, must_beat), load(model)
    loaded_model = loaded_model.with_rates(max_error=max_error, outlier_rate=outlier_rate)
    table = read_labelled_table(loaded_model, tables, labels, read_options)
    evaluate_gate = gate.build_evaluator(loaded_model.target, table)
    evaluation = evaluate_table(loaded_model, table, by)
    print_result(evaluation, as_json, print_evaluation)
    enforce_gate_results(evaluate_gate(loaded_model, evaluation))
