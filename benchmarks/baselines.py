"""The baseline models for the accuracy benchmarks.

Each baseline is fitted on a training frame with the target column "y". For a test frame it returns
the class probabilities, shape (rows, sorted classes), or the regression predictions, shape (rows,).
"""

from collections.abc import Callable
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
from catboost import CatBoostClassifier, CatBoostRegressor
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.model_selection import ParameterSampler

Baseline = Callable[[pd.DataFrame, pd.DataFrame, bool], np.ndarray]

_LIGHTGBM_FIXED_PARAMETERS = {
    "learning_rate": 0.08,
    "n_estimators": 800,
    "n_jobs": 1,
    "verbose": -1,
    "max_bin": 127,
}
_LIGHTGBM_PARAMETER_GRID = {
    "num_leaves": [4, 8, 16, 32, 64],
    "min_child_samples": [3, 10, 30],
    "colsample_bytree": [0.3, 0.6, 1.0],
    "reg_lambda": [0, 1, 10],
    "extra_trees": [False, True],
}
_LIGHTGBM_TRIAL_COUNT = 5


def list_text_columns(frame: pd.DataFrame) -> list[str]:
    """Return the names of the feature columns that are neither numeric nor boolean."""
    return list(frame.drop(columns="y").select_dtypes(exclude=["number", "bool"]))


def build_catboost_inputs(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the features with a placeholder for missing categories, which CatBoost rejects."""
    return frame.drop(columns="y").fillna(dict.fromkeys(list_text_columns(frame), "missing"))


def fit_catboost(train: pd.DataFrame, is_classification: bool) -> Any:
    """Fit CatBoost with default hyperparameters, and text columns as categorical features."""
    estimator_class = CatBoostClassifier if is_classification else CatBoostRegressor
    model = estimator_class(
        cat_features=list_text_columns(train), verbose=0, allow_writing_files=False, thread_count=1
    )
    return model.fit(build_catboost_inputs(train), _encode_targets(train, is_classification))


def predict_with_catboost(
    train: pd.DataFrame, test: pd.DataFrame, is_classification: bool
) -> np.ndarray:
    model = fit_catboost(train, is_classification)
    return _predict_outputs(model, build_catboost_inputs(test), is_classification)


def predict_with_tuned_lightgbm(
    train: pd.DataFrame, test: pd.DataFrame, is_classification: bool
) -> np.ndarray:
    """Tune LightGBM by random search with early stopping on 20% of `train`, refit and predict."""
    train_features, test_features = _encode_one_hot(train, test)
    targets = _encode_targets(train, is_classification)
    is_validation = np.arange(len(train)) % 5 == 0
    estimator_class = lightgbm.LGBMClassifier if is_classification else lightgbm.LGBMRegressor
    candidates = [
        estimator_class(**_LIGHTGBM_FIXED_PARAMETERS, **parameters).fit(
            train_features[~is_validation],
            targets[~is_validation],
            eval_X=train_features[is_validation],
            eval_y=targets[is_validation],
            callbacks=[lightgbm.early_stopping(30, verbose=False)],
        )
        for parameters in ParameterSampler(
            _LIGHTGBM_PARAMETER_GRID, _LIGHTGBM_TRIAL_COUNT, random_state=0
        )
    ]
    best_model = min(candidates, key=lambda model: min(model.best_score_["valid_0"].values()))
    best_model.set_params(n_estimators=best_model.best_iteration_)
    best_model.fit(train_features, targets)
    return _predict_outputs(best_model, test_features, is_classification)


def predict_with_random_forest(
    train: pd.DataFrame, test: pd.DataFrame, is_classification: bool
) -> np.ndarray:
    train_features, test_features = _encode_one_hot(train, test)
    estimator_class = RandomForestClassifier if is_classification else RandomForestRegressor
    model = estimator_class(max_features="sqrt" if is_classification else 1 / 3, random_state=0)
    model.fit(train_features, _encode_targets(train, is_classification))
    return _predict_outputs(model, test_features, is_classification)


BASELINES: dict[str, Baseline] = {
    "CatBoost": predict_with_catboost,
    "tuned LightGBM": predict_with_tuned_lightgbm,
    "random forest": predict_with_random_forest,
}


def _encode_targets(train: pd.DataFrame, is_classification: bool) -> np.ndarray:
    if is_classification:
        return pd.factorize(train["y"], sort=True)[0]
    return train["y"].to_numpy(float)


def _encode_one_hot(train: pd.DataFrame, test: pd.DataFrame) -> list[np.ndarray]:
    """Return the feature matrices of `train` and `test`, with the same one-hot columns."""
    encoded = pd.get_dummies(pd.concat([train, test]).drop(columns="y")).to_numpy(float)
    return np.split(encoded, [len(train)])


def _predict_outputs(model: Any, features: Any, is_classification: bool) -> np.ndarray:
    predict = model.predict_proba if is_classification else model.predict
    return np.asarray(predict(features))
