"""The stored record of each feature type, and its conversion to and from the in-memory feature.

To add a feature type, add a record to `FeatureRecord` and a branch to `encode_feature` and
`decode_feature`.
"""

from typing import Annotated, Literal

from pydantic import Field

from knnserve.io.date_parsing import DateFormat
from knnserve.io.time_zones import TrainingZone
from knnserve.io.vector_parsing import MAX_DIMENSION_COUNT
from knnserve.persistence.records import (
    DateFormatRecord,
    Record,
    StoredScalar,
    StoredTolerance,
    TimeZoneRecord,
)
from knnserve.persistence.text_codec import TextFeatureRecord, encode_text_feature
from knnserve.schema.categorical import CategoricalFeature
from knnserve.schema.datetime import DatetimeFeature
from knnserve.schema.feature import Feature
from knnserve.schema.numeric import NumericFeature
from knnserve.schema.text import TextFeature
from knnserve.schema.vector import VectorFeature


class NumericFeatureRecord(Record):
    type: Literal["numeric"]
    name: str
    usual: float
    nullable: bool
    tolerates: tuple[StoredTolerance, ...]
    observed: tuple[float, float]
    limits: tuple[float, float]
    margin: float | None
    years: bool


class CategoricalFeatureRecord(Record):
    type: Literal["categorical"]
    name: str
    usual: float
    nullable: bool
    tolerates: tuple[StoredTolerance, ...]
    categories: Annotated[tuple[StoredScalar, ...], Field(min_length=1)]


class DatetimeFeatureRecord(Record):
    type: Literal["datetime"]
    name: str
    usual: float
    nullable: bool
    tolerates: tuple[StoredTolerance, ...]
    observed: tuple[float, float]
    dates: DateFormatRecord
    parts: tuple[str, ...]


class VectorFeatureRecord(Record):
    type: Literal["vector"]
    name: str
    nullable: bool
    tolerates: tuple[StoredTolerance, ...]
    #: Its length is the number of dimensions.
    mean: Annotated[tuple[float, ...], Field(min_length=1, max_length=MAX_DIMENSION_COUNT)]


#: The records that hold a whole feature. A text feature also has arrays; see `text_codec`.
SelfContainedRecord = (
    NumericFeatureRecord | CategoricalFeatureRecord | DatetimeFeatureRecord | VectorFeatureRecord
)
FeatureRecord = Annotated[
    SelfContainedRecord | TextFeatureRecord,
    Field(discriminator="type"),
]


def encode_feature(feature: Feature) -> FeatureRecord:
    if isinstance(feature, CategoricalFeature):
        return CategoricalFeatureRecord(
            type="categorical",
            name=feature.name,
            usual=feature.default_value,
            nullable=feature.nullable,
            tolerates=feature.tolerates,
            categories=feature.categories,
        )
    if isinstance(feature, DatetimeFeature):
        return DatetimeFeatureRecord(
            type="datetime",
            name=feature.name,
            usual=feature.default_value,
            nullable=feature.nullable,
            tolerates=feature.tolerates,
            observed=feature.observed,
            dates=encode_date_format(feature.date_format),
            parts=feature.components,
        )
    if isinstance(feature, TextFeature):
        return encode_text_feature(feature)
    if isinstance(feature, VectorFeature):
        return VectorFeatureRecord(
            type="vector",
            name=feature.name,
            nullable=feature.nullable,
            tolerates=feature.tolerates,
            mean=tuple(feature.default_values),
        )
    if not isinstance(feature, NumericFeature):
        raise TypeError(
            f"cannot serialise feature {feature.name!r}: expected a type with a stored record, "
            f"found {type(feature).__name__}"
        )
    return NumericFeatureRecord(
        type="numeric",
        name=feature.name,
        usual=feature.default_value,
        nullable=feature.nullable,
        tolerates=feature.tolerates,
        observed=feature.observed,
        limits=feature.limits,
        margin=feature.margin,
        years=feature.is_year,
    )


def decode_feature(record: SelfContainedRecord) -> Feature:
    if isinstance(record, CategoricalFeatureRecord):
        return CategoricalFeature(
            name=record.name,
            default_value=record.usual,
            nullable=record.nullable,
            tolerates=record.tolerates,
            categories=record.categories,
        )
    if isinstance(record, DatetimeFeatureRecord):
        return DatetimeFeature(
            name=record.name,
            default_value=record.usual,
            nullable=record.nullable,
            tolerates=record.tolerates,
            observed=record.observed,
            date_format=decode_date_format(record.dates),
            components=record.parts,
        )
    if isinstance(record, VectorFeatureRecord):
        return VectorFeature(
            name=record.name,
            nullable=record.nullable,
            tolerates=record.tolerates,
            dimension_count=len(record.mean),
            mean=record.mean,
        )
    return NumericFeature(
        name=record.name,
        default_value=record.usual,
        nullable=record.nullable,
        tolerates=record.tolerates,
        observed=record.observed,
        limits=record.limits,
        margin=record.margin,
        is_year=record.years,
    )


def encode_date_format(date_format: DateFormat) -> DateFormatRecord:
    zone = date_format.time_zone
    return DateFormatRecord(
        order=date_format.order,
        unit=date_format.unit,
        local=date_format.is_local_time,
        time_zone=TimeZoneRecord(names=zone.zone_names, offsets=zone.utc_offsets) if zone else None,
        first_year=date_format.pivot_year,
    )


def decode_date_format(record: DateFormatRecord) -> DateFormat:
    zone = record.time_zone
    return DateFormat(
        order=record.order,
        unit=record.unit,
        is_local_time=record.local,
        time_zone=TrainingZone(zone_names=zone.names, utc_offsets=zone.offsets) if zone else None,
        pivot_year=record.first_year,
    )
