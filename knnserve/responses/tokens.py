"""The JSON schema and the bulk scoring columns of token contributions."""

import numpy as np
from orjson import dumps

from knnserve.explain.explanations import ExplanationBatch
from knnserve.inference.predictor import Predictor
from knnserve.responses.columns import NamedColumns
from knnserve.responses.dictionary_column import DictionaryColumn
from knnserve.responses.json_schema import NUMBER, STRING, create_array_schema, create_object_schema

TOKEN_CONTRIBUTIONS_SCHEMA = {
    "type": "object",
    "additionalProperties": create_array_schema(
        create_object_schema({"token": STRING, "contribution": NUMBER})
    ),
}


def build_token_columns(model: Predictor, explanations: ExplanationBatch) -> NamedColumns:
    """Return a column for each text feature, whose cells are the arrays of /explain as JSON."""
    columns: NamedColumns = []
    for name in model.schema.text_names:
        cells = [dumps(tokens[name]).decode() for tokens in explanations.token_contributions]
        column = DictionaryColumn([*cells, ""], np.arange(len(cells)))
        columns.append((f"token_contributions_{name}", column))
    return columns
