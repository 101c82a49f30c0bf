"""K-nearest-neighbours prediction with input validation, uncertainty and explanations."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from knnserve.errors import (
    GateError,
    KnnserveError,
    ModelFileError,
    SampleError,
    ServiceError,
    TableError,
    TooLargeError,
)

if TYPE_CHECKING:
    from knnserve.client import Client
    from knnserve.model import Model
    from knnserve.persistence.model_file import load
    from knnserve_training.api import add, audit, detect_drift, evaluate, remove, retrain, train
    from knnserve_training.estimators.knn import KNNClassifier, KNNRegressor
    from knnserve_training.estimators.pipeline_conversion import from_pipeline
    from knnserve_training.report import write_report
    from knnserve_training.trainer import Trained
    from knnserve_training.updates.model_version import Updated

__all__ = [
    "Client",
    "GateError",
    "KNNClassifier",
    "KNNRegressor",
    "KnnserveError",
    "Model",
    "ModelFileError",
    "SampleError",
    "ServiceError",
    "TableError",
    "TooLargeError",
    "Trained",
    "Updated",
    "add",
    "audit",
    "detect_drift",
    "evaluate",
    "from_pipeline",
    "load",
    "remove",
    "retrain",
    "train",
    "write_report",
]

# These names are imported on first use, so that `knnserve --help` does not import Numba and
# serving does not import scikit-learn.
_LAZY_IMPORT_MODULES = {
    "Client": "knnserve.client",
    "KNNClassifier": "knnserve_training.estimators.knn",
    "KNNRegressor": "knnserve_training.estimators.knn",
    "Model": "knnserve.model",
    "Trained": "knnserve_training.trainer",
    "Updated": "knnserve_training.updates.model_version",
    "add": "knnserve_training.api",
    "audit": "knnserve_training.api",
    "detect_drift": "knnserve_training.api",
    "evaluate": "knnserve_training.api",
    "from_pipeline": "knnserve_training.estimators.pipeline_conversion",
    "load": "knnserve.persistence.model_file",
    "remove": "knnserve_training.api",
    "retrain": "knnserve_training.api",
    "train": "knnserve_training.api",
    "write_report": "knnserve_training.report",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY_IMPORT_MODULES:
        return getattr(import_module(_LAZY_IMPORT_MODULES[name]), name)
    raise AttributeError(f"module 'knnserve' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
