"""Cross-validate default CatBoost on five folds, fit it to all rows, and save it.

python catboost_training.py TABLE.csv {classification,regression} MODEL
"""

import sys

import numpy as np
import pandas as pd
from catboost import CatBoostClassifier, CatBoostRegressor

table_path, task, model_path = sys.argv[1:]
features = pd.read_csv(table_path)
targets = features.pop("y")
text_columns = list(features.select_dtypes(exclude=["number", "bool"]))
features = features.fillna(dict.fromkeys(text_columns, "missing"))
estimator_class = CatBoostClassifier if task == "classification" else CatBoostRegressor
options = {"cat_features": text_columns, "verbose": 0, "allow_writing_files": False}
for fold_index in range(5):
    is_test = np.arange(len(features)) % 5 == fold_index
    model = estimator_class(**options).fit(features[~is_test], targets[~is_test])
    model.predict(features[is_test])
estimator_class(**options).fit(features, targets).save_model(model_path)
