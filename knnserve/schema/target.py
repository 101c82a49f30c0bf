"""The target of a model: its name, task and classes."""

from dataclasses import dataclass
from typing import Literal

from knnserve.schema.category_encoder import Scalar

MAX_CLASSES = 1000
Task = Literal["classification", "regression"]


@dataclass(frozen=True)
class Target:
    name: str
    task: Task
    #: The class values in scikit-learn's order. `labels` holds their display names.
    classes: tuple[Scalar, ...] = ()
    labels: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        is_classification = self.task == "classification"
        if is_classification != bool(self.classes) or len(self.classes) != len(self.labels):
            raise ValueError(
                "expected one label per class, and classes only for classification, found "
                f"task={self.task!r}, {len(self.classes)} classes and {len(self.labels)} labels"
            )
