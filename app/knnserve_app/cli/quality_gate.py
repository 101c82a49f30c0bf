"""The quality gate on the command line. Imports are deferred so that `--help` starts quickly."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from knnserve.errors import GateError, ModelFileError
from knnserve.utils.atomic_write import is_stream
from knnserve_app.cli.output_files import redirect_stdout_if_output
from knnserve_app.console import stderr_console

if TYPE_CHECKING:
    from knnserve.model import Model
    from knnserve_training.evaluation.quality_gate import GateResult, QualityGate
    from knnserve_training.trainer import Trained


def load_quality_gate(require: list[str] | None, must_beat: Path | None) -> "QualityGate":
    from knnserve.persistence.model_file import load
    from knnserve_training.evaluation.quality_gate import QualityGate

    return QualityGate.from_options(require or (), None if must_beat is None else load(must_beat))


def enforce_gate_results(results: Sequence["GateResult"]) -> None:
    """Print the conditions that passed, and raise GateError if any failed."""
    from knnserve_training.evaluation.quality_gate import enforce_quality_gate

    for result in results:
        if result.passed:
            stderr_console.print(f"Passed: {result.message}")
    enforce_quality_gate(results)


def enforce_training_gates(
    trained: "Trained", output: Path, report: Path | None = None, *, force: bool, as_json: bool
) -> None:
    """Print the card and raise GateError if `trained` fails its gate or must not be saved."""
    from knnserve_app.cli.display import print_card, print_result

    try:
        enforce_gate_results(trained.gate_results)
        if not force:
            check_not_replacing_better_model(output, trained.model)
    except GateError:
        with redirect_stdout_if_output(output, report):
            print_result(trained.card, as_json, print_card)
        raise


def check_not_replacing_better_model(path: Path, model: "Model") -> None:
    """Raise GateError if `path` has a model of the same target with a better baseline grade."""
    from knnserve.persistence.model_file import load
    from knnserve_training.evaluation.quality_gate import compute_baseline_grade, is_same_target

    new_grade = compute_baseline_grade(model.card)
    if new_grade == 2 or is_stream(path) or not path.exists():
        return
    try:
        existing_model = load(path)
    except ModelFileError:
        return
    if (
        is_same_target(existing_model.target, model.target)
        and compute_baseline_grade(existing_model.card) > new_grade
    ):
        comparison = (
            "the new model's improvement over the baseline is not statistically significant"
            if new_grade
            else "the new model does not"
        )
        raise GateError(
            f"{path} contains a model of the same target that outperforms its baseline, and "
            f"{comparison}. Check the table's labels, set -o to a different path, or pass --force "
            "to overwrite the file."
        )
