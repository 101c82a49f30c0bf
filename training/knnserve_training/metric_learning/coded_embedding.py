"""Embeddings of training sets that have wide features, which are columns of dictionary codes."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from knnserve.schema.feature import Feature
from knnserve.schema.text import TextFeature
from knnserve.schema.vector import VectorFeature
from knnserve.text.encoder import TextEncoder
from knnserve.text.offsets import TextOffsets, compute_digests
from knnserve.text.tokenization import normalize_for_encoding
from knnserve.text.vocabulary import fit_vocabulary
from knnserve.transforms.embedding import Embedding
from knnserve.transforms.wide_steps import AppendColumns, SelectColumns
from knnserve.utils.arrays import BoolArray, Float32Array, FloatArray
from knnserve_training.data.dataset import TrainingSet
from knnserve_training.data.sparse_columns import ProjectedFeature, SparseColumn
from knnserve_training.data.wide_columns import TextColumn, VectorColumn, WideColumn
from knnserve_training.metric_learning.registry import fit_embedding
from knnserve_training.metric_learning.wide import fit_wide_embedding
from knnserve_training.metric_learning.wide_inputs import WideInput

#: Rows are expanded in chunks, which bounds the memory for their wide columns.
_CHUNK_ROW_COUNT = 4096
#: The text features divide this many n-grams equally, which bounds the size of the model file.
_MAX_TOTAL_VOCABULARY_SIZE = 80_000

#: Texts get offsets only in a column where this fraction of them occur once. Otherwise new samples
#: often repeat a training text, and its target is then evidence that must not be removed.
_MIN_UNIQUE_TEXT_FRACTION = 0.5

#: Returns a fitted wide feature, given its table in `WideFit.tables`, and `WideFit.offsets`.
_FeatureBuilder = Callable[[Float32Array | None, Float32Array | None], Feature]


class WideBlock(NamedTuple):
    """A wide feature: the index of its column of codes, its dictionary and its fitted form."""

    column_index: int
    column: WideColumn
    feature: Feature


@dataclass(frozen=True, eq=False)
class CodedEmbedding(Embedding):
    """An embedding whose `transform` takes dictionary codes.

    The input of `steps` is the tabular columns followed by the columns of each of `blocks`.
    """

    blocks: tuple[WideBlock, ...]

    def expand_codes(self, values: FloatArray) -> FloatArray:
        """Return the input of `steps` for the rows `values` of a training set."""
        tabular = np.delete(values, [block.column_index for block in self.blocks], axis=1)
        wide = (
            column.expand_codes(values[:, index], feature) for index, column, feature in self.blocks
        )
        return np.hstack([tabular, *wide])

    def transform(self, values: FloatArray) -> FloatArray:
        chunks = np.array_split(values, 1 + len(values) // _CHUNK_ROW_COUNT)
        return np.vstack([Embedding.transform(self, self.expand_codes(rows)) for rows in chunks])

    def transform_mixtures(self, values: FloatArray, donor_values: FloatArray) -> FloatArray:
        """Embed `values` with each wide feature averaged with that of `donor_values`.

        A text's columns are linear in its n-grams, so their mean resembles a concatenation.
        """
        inputs, donor_inputs = self.expand_codes(values), self.expand_codes(donor_values)
        start = values.shape[1] - len(self.blocks)
        inputs[:, start:] = (inputs[:, start:] + donor_inputs[:, start:]) / 2
        return Embedding.transform(self, inputs)


def fit_training_embedding(
    name: str, training_set: TrainingSet, standard: Embedding, *, for_validation: bool = False
) -> Embedding:
    """Like `fit_embedding`, but return a `CodedEmbedding` if `training_set` has wide features."""
    if training_set.wide_columns:
        return _fit_coded_embedding(name, training_set, for_validation=for_validation)
    return fit_embedding(name, training_set, standard, for_validation=for_validation)


def _fit_coded_embedding(
    embedding_name: str, training_set: TrainingSet, *, for_validation: bool
) -> CodedEmbedding:
    """Fit the embedding named `embedding_name`, and the wide features, to `training_set`.

    A vocabulary is fitted to these rows only, so held-out rows have unknown n-grams as often as
    new samples do.
    """
    indices = sorted(training_set.wide_columns)
    columns = [training_set.wide_columns[index] for index in indices]
    text_count = sum(isinstance(column, TextColumn) for column in columns)
    prepare_input = partial(
        _prepare_input, max_vocabulary_size=_MAX_TOTAL_VOCABULARY_SIZE // max(text_count, 1)
    )
    inputs, feature_builders = zip(
        *map(prepare_input, columns, training_set.values.T[indices]), strict=True
    )
    tabular_set = training_set.drop_wide_columns()
    normalize = all(column.is_normalized for column in columns if isinstance(column, VectorColumn))
    fitted = fit_wide_embedding(
        embedding_name, tabular_set, inputs, normalize=normalize, for_validation=for_validation
    )
    features = [
        build(table, fitted.offsets)
        for build, table in zip(feature_builders, fitted.tables, strict=True)
    ]
    steps = fitted.steps
    if fitted.tabular is not None:
        tabular_width = fitted.tabular.input_width
        input_width = tabular_width + sum(feature.width for feature in features)
        steps = (
            SelectColumns(np.arange(tabular_width), np.array([input_width])),
            *fitted.tabular.steps,
            AppendColumns(
                np.arange(tabular_width, input_width), np.array([fitted.tabular.output_width])
            ),
            *steps,
        )
    return CodedEmbedding(steps, tuple(map(WideBlock, indices, columns, features)))


def _prepare_input(
    column: WideColumn, codes: FloatArray, max_vocabulary_size: int
) -> tuple[WideInput, _FeatureBuilder]:
    """Return the learner's input for the rows `codes`, and the function that builds the feature."""
    if isinstance(column, TextColumn):
        return _prepare_text_input(column, codes, max_vocabulary_size)
    if isinstance(column, SparseColumn):
        return _prepare_sparse_input(column, codes)
    assert isinstance(column, VectorColumn)
    feature = VectorFeature(column.name, dimension_count=column.vectors.shape[1])
    return WideInput(sparse=None, dense=column.get_vectors(codes), unknown=None), lambda *_: feature


def _prepare_text_input(
    column: TextColumn, codes: FloatArray, max_vocabulary_size: int
) -> tuple[WideInput, _FeatureBuilder]:
    texts, static = column.get_texts(codes), column.static_embedding
    vocabulary = fit_vocabulary(texts, max_vocabulary_size)
    ngrams, unknown_fractions = vocabulary.vectorize(texts)
    dense = np.empty((len(texts), 0)) if static is None else static.encode(texts)
    dense[np.isnan(codes)] = unknown_fractions[np.isnan(codes)] = np.nan
    normalized_texts = [*map(normalize_for_encoding, texts)]
    offset_mask = _compute_offset_mask(normalized_texts)

    def build_feature(table: Float32Array | None, row_offsets: Float32Array | None) -> Feature:
        assert table is not None
        offsets = None
        if row_offsets is not None and offset_mask.any():
            digests = compute_digests([*compress(normalized_texts, offset_mask)])
            offsets = TextOffsets(tuple(digests), row_offsets[offset_mask])
        return TextFeature(column.name, encoder=TextEncoder(vocabulary, table, static, offsets))

    return WideInput(ngrams, dense, unknown_fractions, offset_mask), build_feature


def _compute_offset_mask(normalized_texts: list[str]) -> BoolArray:
    """Return which rows have a text that occurs once, or no row if few texts do."""
    counts = Counter(filter(None, normalized_texts))
    is_unique = np.array([counts[text] == 1 for text in normalized_texts])
    return np.asarray(is_unique & (is_unique.sum() >= _MIN_UNIQUE_TEXT_FRACTION * counts.total()))


def _prepare_sparse_input(
    column: SparseColumn, codes: FloatArray
) -> tuple[WideInput, _FeatureBuilder]:
    """Present a sparse matrix as the n-grams of a text, none of which is unknown."""
    rows = column.scaler.transform(column.get_rows(codes)).astype(np.float32)

    def build_feature(table: Float32Array | None, _: Float32Array | None) -> Feature:
        assert table is not None
        # The appended column is the unknown fraction.
        table = np.pad(table, ((0, 0), (0, 1)))
        # A column that only held-out rows use must be ignored, like one that only new samples use.
        table[np.bincount(rows.indices, minlength=len(table)) == 0] = 0
        return ProjectedFeature(
            column.name, dimension_count=table.shape[1], scaler=column.scaler, table=table
        )

    dense, unknown_fractions = np.empty((len(codes), 0)), np.zeros(len(codes))
    return WideInput(sparse=rows, dense=dense, unknown=unknown_fractions), build_feature
