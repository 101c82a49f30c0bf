"""The `knnserve` command. Slow imports are deferred until Ctrl-C is handled."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from knnserve_app.interrupts import exit_on_interrupt

if TYPE_CHECKING:
    import typer

# Each command is a function in the module of the same name.
_COMMANDS = (
    "train",
    "serve",
    "predict",
    "evaluate",
    "drift",
    "audit",
    "add",
    "remove",
    "retrain",
    "export",
    "info",
)


def build_cli(command_name: str | None = None) -> "typer.Typer":
    """Return the application with all commands, or only `command_name` to save import time."""
    import typer

    from knnserve_app.cli.options import SingleValueCommand, handle_root_options

    cli = typer.Typer(
        callback=handle_root_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for name in [command_name] if command_name in _COMMANDS else _COMMANDS:
        module = import_module(f"knnserve_app.cli.{name}")
        cli.command(name, cls=SingleValueCommand)(getattr(module, name))
    return cli


def main() -> None:
    with exit_on_interrupt():
        from knnserve_app.cli import runner

        runner.run_application(build_cli(*sys.argv[1:2]), "knnserve")
