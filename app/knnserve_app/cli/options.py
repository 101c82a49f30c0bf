"""The arguments, options and argument parsing that subcommands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

ModelArgument = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A file from `knnserve train`.")
]
TABLES_HELP = "CSV, Excel, Parquet or JSON files, a partitioned directory, or - for standard input."
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
UpdateOutputOption = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="FILE", help="The output file. Default: replace MODEL."),
]
RequireOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="'SCORE>=X'",
        help="Exit with status 4 unless a metric meets this bound. May be repeated.",
        rich_help_panel="Quality gate",
    ),
]
MustBeatOption = Annotated[
    Path | None,
    typer.Option(
        metavar="MODEL",
        help="Fail unless the scores exceed this model's, on rows that neither was trained on.",
        rich_help_panel="Quality gate",
    ),
]
MaxErrorOption = Annotated[
    float | None,
    typer.Option(
        metavar="P",
        help="Abstain so that the error rate of the other samples is at most P, with 90% "
        "confidence.",
        rich_help_panel="Abstention",
    ),
]
OutlierRateOption = Annotated[
    float | None,
    typer.Option(
        metavar="P",
        help="Flag this fraction of ordinary samples as outliers. Default: the model's, or 0.01.",
        rich_help_panel="Abstention",
    ),
]
TolerateOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="categories,gaps,limits",
        help="Flag instead of rejecting unknown categories, missing values (gaps) or "
        "out-of-range numbers (limits). Also accepts all or none.",
        rich_help_panel="Limits",
    ),
]


def make_column_option(flag: str, help_text: str, metavar: str = "COL") -> Any:
    """Return an option that assigns a role to a column of a labelled table."""
    return typer.Option(flag, metavar=metavar, help=help_text, rich_help_panel="Columns")


TaskOption = Annotated[
    str | None,
    make_column_option("--task", "classification or regression. Default: inferred.", "TASK"),
]
IdOption = Annotated[
    str | None, make_column_option("--id", "The row ID column, which is not a feature.")
]
GroupOption = Annotated[
    str | None,
    make_column_option("--group", "Keep rows with the same value in the same split."),
]
NoGroupOption = Annotated[
    bool, make_column_option("--no-group", "Do not group rows, even where an ID repeats.")
]
DropOption = Annotated[
    list[str] | None, make_column_option("--drop", "Ignore this column. May be repeated.")
]
KeepOption = Annotated[
    list[str] | None,
    make_column_option(
        "--keep", "Use this column even if it is detected as an ID. May be repeated."
    ),
]
CategoricalOption = Annotated[
    list[str] | None,
    make_column_option(
        "--categorical", "Treat this column's numbers as categories. May be repeated."
    ),
]
TextOption = Annotated[
    list[str] | None,
    make_column_option("--text", "Use this column as a text feature. May be repeated."),
]
VectorOption = Annotated[
    list[str] | None,
    make_column_option("--vector", "Use this column of lists as a vector. May be repeated."),
]
TextEncoderOption = Annotated[
    str | None,
    typer.Option(
        "--text-encoder",
        metavar="NAME",
        help="A Model2Vec model for the text features: a Hugging Face name or a directory.",
        rich_help_panel="Columns",
    ),
]


def _make_read_parameter(
    flag: str, value_type: Any, default: object, help_text: str, **option_arguments: Any
) -> inspect.Parameter:
    name = flag.partition("/")[0].removeprefix("--").replace("-", "_")
    option = typer.Option(
        flag, help=help_text, rich_help_panel="Reading the table", **option_arguments
    )
    annotation = Annotated[value_type, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


#: Each parameter has the name of a field of `ReadOptions`.
_READ_PARAMETERS = [
    _make_read_parameter(
        "--sheet", str | None, None, "The sheet of a workbook, by name or position.", metavar="NAME"
    ),
    _make_read_parameter(
        "--encoding",
        str | None,
        None,
        "The text encoding, such as cp1252. Default: UTF-8.",
        metavar="NAME",
    ),
    _make_read_parameter(
        "--header/--no-header",
        bool | None,
        None,
        "Whether the first row is a header. Default: detected.",
    ),
    _make_read_parameter(
        "--header-rows", int | None, None, "The number of rows in the header.", metavar="N"
    ),
    _make_read_parameter(
        "--separator",
        str | None,
        None,
        'The delimiter: a character, "tab" or "blank". Default: detected.',
        metavar="CHAR",
    ),
    _make_read_parameter(
        "--decimal", str | None, None, 'The decimal separator: "." or ",".', metavar="MARK"
    ),
    _make_read_parameter(
        "--skip", int, 0, "The number of leading lines to skip.", min=0, metavar="N"
    ),
    _make_read_parameter(
        "--gap",
        list[str] | None,
        None,
        "A token or number that means a missing value.",
        metavar="WORD",
    ),
    _make_read_parameter(
        "--not-gap",
        list[str] | None,
        None,
        "Treat this number as a valid value, not a missing-value code.",
        metavar="NUMBER",
    ),
    _make_read_parameter(
        "--below-limit",
        list[str] | None,
        None,
        "A token, such as ND, that means below the detection limit.",
        metavar="WORD",
    ),
    _make_read_parameter(
        "--as-is", bool, False, "Disable the heuristics that drop rows and columns."
    ),
]


def add_read_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the table options to `command`, which receives them as one `read_options` argument."""

    @wraps(command)
    def call_with_read_options(**arguments: Any) -> None:
        from knnserve.io import ReadOptions

        provided = {option.name: arguments.pop(option.name) for option in _READ_PARAMETERS}
        provided = {name: value for name, value in provided.items() if value is not None}
        command(**arguments, read_options=ReadOptions(**provided))

    command_parameters = [
        parameter
        for parameter in inspect.signature(command).parameters.values()
        if parameter.name != "read_options"
    ]
    # Typer reads both the signature and the annotations.
    vars(call_with_read_options)["__signature__"] = inspect.Signature(
        command_parameters + _READ_PARAMETERS
    )
    call_with_read_options.__annotations__ = {
        parameter.name: parameter.annotation for parameter in command_parameters + _READ_PARAMETERS
    }
    del call_with_read_options.__wrapped__
    return call_with_read_options


class SingleValueCommand(TyperCommand):
    """Rejects a repeated single-value option, of which Typer would silently use the last."""

    def get_params(self, ctx: Any) -> list[Any]:
        params = super().get_params(ctx)
        for param in params:
            if isinstance(param, TyperOption) and param.is_flag:
                # Typer's help would show `<bool>`, as if the flag took a value.
                param.metavar = ""
        return params

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        provided = self.make_parser(ctx).parse_args(args=list(args))[2]
        for param in provided:
            is_switch = (
                isinstance(param, TyperOption) and param.is_flag and not param.secondary_opts
            )
            if provided.count(param) > 1 and not (param.multiple or is_switch):
                name = "/".join([param.opts[0], *param.secondary_opts])
                ctx.fail(
                    f"{name} accepts one value, but was specified {provided.count(param)} times."
                )
        return super().parse_args(ctx, args)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(version("knnserve"))
        raise typer.Exit


def handle_root_options(
    _: Annotated[
        bool,
        typer.Option("--version", metavar="", callback=_print_version, help="Show the version."),
    ] = False,
) -> None:
    """Train a nearest-neighbour model on a labelled table, and serve it."""
