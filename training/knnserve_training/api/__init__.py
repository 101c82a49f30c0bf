"""The Python API of the train, evaluate, drift, audit, add, remove and retrain commands."""

from knnserve_training.api.auditing import audit
from knnserve_training.api.drift import detect_drift
from knnserve_training.api.evaluation import evaluate
from knnserve_training.api.retraining import retrain
from knnserve_training.api.training import train
from knnserve_training.api.updates import add, remove

__all__ = ["add", "audit", "detect_drift", "evaluate", "remove", "retrain", "train"]
