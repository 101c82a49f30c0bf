"""The display of training progress on standard error."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from knnserve_training.settings import ProgressCallback


@contextmanager
def report_progress(console: Console | None = None) -> Iterator[ProgressCallback]:
    """Yield a callback that draws a bar per stage on a terminal, or prints each stage's name."""
    output = console or Console(stderr=True)
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    progress_bars, tasks = Progress(*columns, console=output, transient=True), {}

    def update_progress(stage: str, completed_count: int, step_count: int) -> None:
        if stage not in tasks:
            tasks[stage] = progress_bars.add_task(stage, total=step_count)
            if not output.is_terminal:
                output.print(f"{stage}...")
        progress_bars.update(tasks[stage], completed=completed_count)

    with progress_bars if output.is_terminal else nullcontext():
        yield update_progress
