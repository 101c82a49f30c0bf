"""The Pipeline's first step, which encodes a DataFrame as `values` with scikit-learn alone.

Each feature type has one entry in `TRANSFORMER_BUILDERS`.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OrdinalEncoder

from knnserve.inference.state import ModelDefinition
from knnserve.io.float32 import find_float32_twin
from knnserve.schema.categorical import UNKNOWN_CATEGORY, CategoricalFeature
from knnserve.schema.datetime import DatetimeFeature
from knnserve.schema.feature import Feature, index_by_column
from knnserve.schema.numeric import NumericFeature
from knnserve.schema.text import TextFeature
from knnserve.schema.vector import VectorFeature
from knnserve.transforms.sklearn_steps import (
    make_function_transformer,
    make_ordered_column_transformer,
)
from knnserve.utils.text_normalization import MISSING_TOKENS
from knnserve_training.export.sklearn_date_parser import build_date_parser
from knnserve_training.export.sklearn_text_encoder import build_text_transformer


class InputTransformer(NamedTuple):
    """One entry of a ColumnTransformer, whose output is the columns of its features, in order."""

    name: str
    transformer: Any
    #: A list of feature names gives the transformer a DataFrame, and one name gives it a Series.
    selector: list[str] | str


def build_input_step(definition: ModelDefinition) -> Any:
    """Return an unfitted transformer from a DataFrame of features to `values`."""
    entries = [entry for builder in TRANSFORMER_BUILDERS.values() for entry in builder(definition)]
    schema = definition.schema
    slices = dict(zip(schema.names, schema.slices, strict=True))
    column_indices = [
        index
        for _, _, selector in entries
        for name in ([selector] if isinstance(selector, str) else selector)
        for index in range(schema.width)[slices[name]]
    ]
    # Plain tuples, because the pickled Pipeline must not refer to a class of this package.
    transformers = [(entry.name, entry.transformer, entry.selector) for entry in entries]
    return make_ordered_column_transformer(transformers, np.array(column_indices))


def _build_numeric_transformers(definition: ModelDefinition) -> Iterator[InputTransformer]:
    features = index_by_column(definition.schema.features, NumericFeature).values()
    sentinels = definition.sentinels
    missing_codes = dict.fromkeys((*sentinels.missing_tokens, *sentinels.missing_numbers), np.nan)
    replacements = {
        feature.name: _map_missing_strings(feature) | missing_codes for feature in features
    }
    to_floats = FunctionTransformer(np.asarray, kw_args={"dtype": np.float64})
    steps = [*_build_replace_steps(replacements), ("floats", to_floats)]
    yield InputTransformer("numbers", Pipeline(steps), list(replacements))


def _build_categorical_transformers(definition: ModelDefinition) -> Iterator[InputTransformer]:
    categorical = index_by_column(definition.schema.features, CategoricalFeature).values()
    # The schema's features are also nullable where the policy tolerates missing values.
    trained_nullable = {feature.name: feature.nullable for feature in definition.features}
    # As objects, values match whether pandas parsed them as integers, floats or booleans.
    to_objects = FunctionTransformer(pd.DataFrame.astype, kw_args={"dtype": object})
    open_options = {"handle_unknown": "use_encoded_value", "unknown_value": int(UNKNOWN_CATEGORY)}
    for name, is_open in ("categories", False), ("open_categories", True):
        features = [
            feature for feature in categorical if feature.accepts_unknown_categories == is_open
        ]
        replacements = {
            feature.name: _map_category_variants(
                feature, had_missing=trained_nullable[feature.name]
            )
            for feature in features
        }
        steps = _build_replace_steps(replacements)
        if steps:
            # pandas 2 downcasts a column after `replace`.
            steps.append(("objects_again", to_objects))
        categories = [
            np.array([*feature.categories, *[np.nan] * feature.nullable], dtype=object)
            for feature in features
        ]
        encoder = OrdinalEncoder(categories=categories, **open_options if is_open else {})
        pipeline = Pipeline([("objects", to_objects), *steps, ("positions", encoder)])
        yield InputTransformer(name, pipeline, list(replacements))


def _build_datetime_transformers(definition: ModelDefinition) -> Iterator[InputTransformer]:
    for index, feature in index_by_column(definition.features, DatetimeFeature).items():
        yield InputTransformer(
            f"date_{index}", build_date_parser(feature.date_format), feature.name
        )


def _build_text_transformers(definition: ModelDefinition) -> Iterator[InputTransformer]:
    for index, feature in index_by_column(definition.features, TextFeature).items():
        transformer = build_text_transformer(feature.encoder)
        yield InputTransformer(f"text_{index}", transformer, feature.name)


def _build_vector_transformers(definition: ModelDefinition) -> Iterator[InputTransformer]:
    for index, feature in index_by_column(definition.schema.features, VectorFeature).items():
        # Broadcasting turns the scalar of a missing vector into a row, and checks each length.
        to_row = partial(np.full, feature.dimension_count, dtype=np.float64)
        steps = [
            make_function_transformer(pd.Series.astype, dtype=object),
            make_function_transformer(pd.Series.apply, func=to_row),
            make_function_transformer(np.stack),
        ]
        yield InputTransformer(f"vector_{index}", make_pipeline(*steps), feature.name)


#: For each feature type, the function that yields the transformers for all features of that type.
TRANSFORMER_BUILDERS: dict[
    type[Feature], Callable[[ModelDefinition], Iterator[InputTransformer]]
] = {
    NumericFeature: _build_numeric_transformers,
    CategoricalFeature: _build_categorical_transformers,
    DatetimeFeature: _build_datetime_transformers,
    TextFeature: _build_text_transformers,
    VectorFeature: _build_vector_transformers,
}


def _build_replace_steps(replacements: Mapping[str, dict[Any, Any]]) -> list[tuple[str, Any]]:
    """Return a step that applies each column's replacements, or no step if there are none."""
    to_replace = {name: mapping for name, mapping in replacements.items() if mapping}
    transformer = FunctionTransformer(pd.DataFrame.replace, kw_args={"to_replace": to_replace})
    return [("respell", transformer)] if to_replace else []


def _map_missing_strings(feature: Feature) -> dict[Any, Any]:
    """Map to NaN the strings that mean a missing value to knnserve but not to pandas."""
    return dict.fromkeys(("?", "\\N"), np.nan) if feature.nullable else {}


def _map_category_variants(feature: CategoricalFeature, *, had_missing: bool) -> dict[Any, Any]:
    """Map the values that `pandas.read_csv` may produce to the feature's categories."""
    strings = [category for category in feature.categories if isinstance(category, str)]
    mapping = {key: nan for key, nan in _map_missing_strings(feature).items() if key not in strings}
    parsed_as_missing = [
        string for string in strings if string in MISSING_TOKENS or string == "None"
    ]
    if len(parsed_as_missing) == 1 and not had_missing:
        mapping[np.nan] = parsed_as_missing[0]
    elif feature.nullable:
        mapping[None] = np.nan
    if all(string.isdecimal() for string in strings):
        mapping |= {int(string): string for string in strings}
    for number in (category for category in feature.categories if isinstance(category, float)):
        if (twin := find_float32_twin(number)) and twin not in feature.categories:
            mapping[twin] = number
    for boolean in (category for category in feature.categories if isinstance(category, bool)):
        mapping |= {case(str(boolean)): boolean for case in (str.lower, str.title, str.upper)}
    return mapping
