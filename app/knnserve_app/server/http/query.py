"""Pydantic models of the routes' query parameters, used for validation and for OpenAPI."""

from collections.abc import Callable
from functools import cache, partial
from typing import Annotated, Any, Literal, TypeVar, get_origin
from urllib.parse import parse_qs

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
)
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import PydanticCustomError

from knnserve.errors import KnnserveError, format_suggestion, format_value, truncate_text
from knnserve.explain.explanations import find_class_index
from knnserve.filtering.filters import (
    MAX_CONDITIONS,
    PrivateColumnError,
    find_filter_column,
    parse_condition,
)
from knnserve.inference.conformal import DEFAULT_COVERAGE
from knnserve.responses.json_schema import STRING, JsonObject
from knnserve_app.server.errors import RequestError
from knnserve_app.server.inference import ScoringOptions
from knnserve_app.server.loaded_model import LoadedModel

_Query = TypeVar("_Query", bound="EmptyQuery")
#: For error messages, a description of each parameter that has no validator function.
_EXPECTED_VALUES = {
    "coverage": "a number between 0 and 1, such as 0.9",
    "max_error": "a number between 0 and 1, such as 0.05",
    "outlier_rate": "a number between 0 and 1, such as 0.01",
    "errors": '"each"',
}


def _check_neighbor_count(text: Any, info: ValidationInfo) -> Any:
    """Accept only digits, up to the row count. Pydantic alone would also accept "3.0" and "1_0"."""
    assert info.context
    loaded_model: LoadedModel = info.context
    row_count = loaded_model.model.row_count
    is_digits = isinstance(text, str) and text.isascii() and text.isdigit() and len(text) < 20
    if is_digits and 1 <= int(text) <= row_count:
        return text
    raise ValueError(f"expected an integer from 1 to {row_count}, found {format_value(text)}")


def _check_abstention_support(max_error: float, info: ValidationInfo) -> float:
    assert info.context
    loaded_model: LoadedModel = info.context
    if reason := loaded_model.model.abstention.unsupported_reason:
        raise ValueError(reason)
    return max_error


def _check_label(label: str, info: ValidationInfo) -> str:
    assert info.context
    loaded_model: LoadedModel = info.context
    try:
        find_class_index(loaded_model.model, label)
    except KnnserveError as error:
        raise ValueError(str(error)) from None
    return label


def _parse_filter(parse: Callable[..., Any], text: str, info: ValidationInfo) -> Any:
    assert info.context
    loaded_model: LoadedModel = info.context
    try:
        return parse(
            loaded_model.model.filter_columns, text, features_only=not loaded_model.exposes_rows
        )
    except PrivateColumnError as error:
        raise PydanticCustomError("forbidden", "{reason}", {"reason": str(error)}) from None


Coverage = Annotated[
    float,
    Field(gt=0, lt=1, description="The target coverage of the prediction set or interval."),
]
MaxError = Annotated[
    Annotated[float, Field(gt=0, lt=1)] | SkipJsonSchema[None],
    AfterValidator(_check_abstention_support),
    Field(description="Add `abstain`, so that the other samples have at most this error rate."),
]
OutlierRate = Annotated[
    Annotated[float, Field(gt=0, lt=1)] | SkipJsonSchema[None],
    Field(description="The fraction of ordinary samples that are flagged as outliers."),
]
ExplainedLabel = Annotated[
    str | SkipJsonSchema[None],
    AfterValidator(_check_label),
    Field(description="Explain the probability of this class instead of the predicted one."),
]
ErrorMode = Annotated[
    Literal["each"] | SkipJsonSchema[None],
    Field(description="With `each`, an invalid sample in a batch gets an error at its index."),
]
NeighborCount = Annotated[
    int | SkipJsonSchema[None],
    BeforeValidator(_check_neighbor_count),
    Field(description="The number of neighbours to return. It does not affect the prediction."),
]
SameColumns = Annotated[
    list[
        Annotated[
            Any, PlainValidator(partial(_parse_filter, find_filter_column)), WithJsonSchema(STRING)
        ]
    ],
    Field(
        default_factory=list,
        max_length=MAX_CONDITIONS,
        description="List only rows that have the same value as the sample in this column.",
    ),
]
WhereConditions = Annotated[
    list[
        Annotated[
            Any, PlainValidator(partial(_parse_filter, parse_condition)), WithJsonSchema(STRING)
        ]
    ],
    Field(
        default_factory=list,
        max_length=MAX_CONDITIONS,
        description="List only rows that meet `COL=VALUE` or `COL!=VALUE`; for numbers and dates "
        "also `>=`, `<=`, `>` and `<`.",
    ),
]


class EmptyQuery(BaseModel):
    """A query without parameters, and the base class of the others."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    def to_options(self, loaded_model: LoadedModel) -> ScoringOptions:
        """Return the scoring options that this query selects."""
        return ScoringOptions()

    @classmethod
    def describe_parameters(cls, loaded_model: LoadedModel) -> dict[str, JsonObject]:
        """Return the JSON schema of each parameter that has an effect on `loaded_model`."""
        schemas = {
            name: {
                key: value for key, value in schema.items() if key != "title" and value is not None
            }
            for name, schema in cls.model_json_schema()["properties"].items()
        }
        if "errors" in schemas:
            schemas["errors"]["enum"] = [schemas["errors"].pop("const")]
        if "k" in schemas:
            row_count = loaded_model.model.row_count
            schemas["k"] |= {
                "minimum": 1,
                "maximum": row_count,
                "default": loaded_model.default_neighbor_count,
            }
        if parse_query(cls, b"", loaded_model).to_options(loaded_model).coverage is None:
            schemas.pop("coverage", None)
        if loaded_model.model.abstention.unsupported_reason:
            schemas.pop("max_error", None)
        if loaded_model.model.labels and "label" in schemas:
            schemas["label"]["enum"] = loaded_model.model.labels
        else:
            schemas.pop("label", None)
        return schemas


class PredictQuery(EmptyQuery):
    coverage: Coverage = DEFAULT_COVERAGE
    max_error: MaxError = None
    outlier_rate: OutlierRate = None
    errors: ErrorMode = None

    def to_options(self, loaded_model: LoadedModel) -> ScoringOptions:
        return ScoringOptions(
            self._select_coverage(loaded_model),
            reports_errors_per_sample=bool(self.errors),
            max_error=self.max_error,
            outlier_rate=self.outlier_rate,
        )

    def _select_coverage(self, loaded_model: LoadedModel) -> float | None:
        return _get_interval_coverage(self.coverage, loaded_model)


class ProbaQuery(PredictQuery):
    def _select_coverage(self, loaded_model: LoadedModel) -> float | None:
        return self.coverage


class NeighborsQuery(EmptyQuery):
    k: NeighborCount = None
    same: SameColumns
    where: WhereConditions
    coverage: Coverage = DEFAULT_COVERAGE
    max_error: MaxError = None
    outlier_rate: OutlierRate = None
    errors: ErrorMode = None

    def to_options(self, loaded_model: LoadedModel) -> ScoringOptions:
        return ScoringOptions(
            _get_interval_coverage(self.coverage, loaded_model),
            neighbor_count=self.k or loaded_model.default_neighbor_count,
            reports_errors_per_sample=bool(self.errors),
            same=tuple(self.same),
            where=tuple(self.where),
            max_error=self.max_error,
            outlier_rate=self.outlier_rate,
        )


class ExplainQuery(PredictQuery):
    label: ExplainedLabel = None

    def to_options(self, loaded_model: LoadedModel) -> ScoringOptions:
        return (
            super()
            .to_options(loaded_model)
            ._replace(needs_explanations=True, explained_label=self.label)
        )


class V1ExplainQuery(EmptyQuery):
    coverage: Coverage = DEFAULT_COVERAGE
    max_error: MaxError = None
    outlier_rate: OutlierRate = None

    def to_options(self, loaded_model: LoadedModel) -> ScoringOptions:
        return ScoringOptions(
            _get_interval_coverage(self.coverage, loaded_model),
            needs_explanations=True,
            max_error=self.max_error,
            outlier_rate=self.outlier_rate,
        )


def _get_interval_coverage(coverage: float, loaded_model: LoadedModel) -> float | None:
    """Return None for a classifier, whose prediction sets only /proba computes."""
    return None if loaded_model.classes else coverage


def parse_query(
    query_type: type[_Query], query_string: bytes, loaded_model: LoadedModel | None = None
) -> _Query:
    """Validate `query_string`, and raise `RequestError` for the first invalid parameter."""
    if not query_string:
        default_query: _Query = _get_default_query(query_type)
        return default_query
    parameters = parse_qs(query_string.decode(errors="replace"), keep_blank_values=True)
    list_names = _get_list_parameter_names(query_type)
    values = {
        name: texts if name in list_names or len(texts) > 1 else texts[0]
        for name, texts in parameters.items()
    }
    try:
        return query_type.model_validate(values, context=loaded_model)
    except ValidationError as error:
        raise _convert_validation_error(query_type, error) from None


@cache
def _get_default_query(query_type: Any) -> Any:
    return query_type()


@cache
def _get_list_parameter_names(query_type: Any) -> set[str]:
    fields = query_type.model_fields.items()
    return {name for name, field in fields if get_origin(field.annotation) is list}


def _convert_validation_error(query_type: type[EmptyQuery], error: ValidationError) -> RequestError:
    """Report one of pydantic's errors in the service's format. An unknown name takes priority."""
    detail = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
    name, value, context = str(detail["loc"][0]), detail["input"], detail.get("ctx", {})
    location = ["query", truncate_text(name)]
    if detail["type"] == "extra_forbidden":
        names = [*query_type.model_fields]
        expected = f"a query parameter among {', '.join(names)}" if names else "no query parameter"
        message = f"expected {expected}, found {format_value(name)}{format_suggestion(name, names)}"
        return RequestError(422, "extra_forbidden", message, location)
    if detail["type"] == "forbidden":
        return RequestError(403, "forbidden", detail["msg"], location)
    if isinstance(value, list):
        expected = f"at most {context['max_length']}" if "max_length" in context else "one value"
        message = f"expected {expected}, found {len(value)}"
    elif "error" in context:
        message = str(context["error"])
    else:
        message = (
            f"expected {_EXPECTED_VALUES.get(name, 'a valid value')}, found {format_value(value)}"
        )
    return RequestError(422, "value_error", message, location)
