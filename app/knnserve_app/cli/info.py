"""The `knnserve info` command."""

from knnserve_app.cli import options


def info(model: options.ModelArgument, as_json: options.JsonOption = False) -> None:
    """Print a model's card."""
    from knnserve.persistence.model_file import load_without_index
    from knnserve_app.cli.display import print_card, print_result

    print_result(load_without_index(model).card, as_json, print_card)
