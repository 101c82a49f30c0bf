"""The embedding of text and vector features, alone or beside tabular features.

It concatenates three linear maps of the n-grams, the dense columns and the tabular points:

- Ridge regression scores, which are robust to label noise.
- NCA maps, which separate many small classes better than the scores do.
- An unsupervised projection. It keeps unrelated samples far from the reference rows, and separates
  the rows and classes that are added after training.

The scores and the maps partly memorise each training text's target. Its row is therefore shifted
towards where it would be had it been held out, which keeps the vote's probabilities calibrated.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from sklearn.utils.extmath import randomized_svd

from knnserve.transforms.embedding import Embedding
from knnserve.transforms.steps import Linear, Scale, Transform
from knnserve.transforms.wide_steps import Normalize
from knnserve.utils.arrays import Float32Array
from knnserve_training.data.dataset import TrainingSet
from knnserve_training.data.splits import sample_indices
from knnserve_training.metric_learning.additive_terms import AdditiveTerms
from knnserve_training.metric_learning.design_matrix import DesignMatrix, compute_radius
from knnserve_training.metric_learning.nca import NCAObjective
from knnserve_training.metric_learning.registry import UNSUPERVISED_EMBEDDINGS, fit_embedding
from knnserve_training.metric_learning.standard import fit_standard_embedding
from knnserve_training.metric_learning.wide_inputs import (
    StandardizedInputs,
    WideInput,
    standardize_inputs,
)
from knnserve_training.metric_learning.wide_map import WideMap, train_wide_map
from knnserve_training.metric_learning.wide_scores import fit_wide_scores
from knnserve_training.tasks import map_tasks

# Ridge regression scores the most frequent classes, provided that they have most of the rows.
_MAX_SCORED_CLASSES, _MIN_SCORED_ROW_FRACTION = 32, 0.8
_MAP_COUNT = 2
_STEPS_PER_SQRT_ROW, _MIN_STEPS = 2.8, 30
# The dimensions of the n-grams' random projection, in an unsupervised and a supervised embedding.
_UNSUPERVISED_TABLE_WIDTH, _RANDOM_PROJECTION_WIDTH = 128, 32
_MAX_COMPONENT_COUNT, _MAX_PCA_ROWS = 96, 3000
_MISSING_INDICATOR_WEIGHT = 0.5
_MIN_SIGNAL = 0.2


@dataclass(frozen=True, kw_only=True)
class _WideConfig:
    """The hyperparameters that depend on the target. Weights are relative to that of the scores."""

    score_count: int
    #: The dimensions of each NCA map, and the weight of all maps together.
    map_width: int
    map_weight: float
    #: Below this validation R² of the ridge regression, the signal strength is proportionally less
    #: than 1: the maps take fewer steps, and the supervised parts have less weight.
    noiseless_r2: float = 0.6
    #: The maps memorise noisy targets, so their weight is also multiplied by the signal strength
    #: raised to this exponent.
    map_signal_exponent: float = 0.5
    #: The fraction of `WideMap.shifts` that a row takes. They overstate the effect of holding it
    #: out, since the other rows would then have made some of the same updates.
    map_shift_fraction: float
    normalize_maps: bool = True
    #: The weight of the n-grams' random projection.
    projection_weight: float = 0.35
    #: The weight of the principal components of the vectors and static embeddings.
    component_weight: float
    #: The weight of the tabular features' own embedding.
    tabular_weight: float = 0.3


@dataclass(frozen=True)
class WideFit:
    """The fitted parts of an embedding with text or vector features."""

    #: For each input, the n-gram table of shape (vocabulary, width), or None for a vector.
    tables: tuple[Float32Array | None, ...]
    #: The embedding of the tabular features, then their additive scores. None if there are none.
    tabular: Embedding | None
    #: These read the output of `tabular`, then each input's `sparse @ table`, dense and unknown.
    steps: tuple[Transform, ...]
    #: Shape (rows, supervised dimensions). What to add to the leading columns of `sparse @ table`
    #: for the rows in each input's `offset_mask`.
    offsets: Float32Array | None = None


def fit_wide_embedding(
    name: str,
    training_set: TrainingSet,
    inputs: Sequence[WideInput],
    *,
    normalize: bool,
    for_validation: bool,
) -> WideFit:
    """Fit the embedding `name` to `inputs` and to the tabular features in `training_set`.

    `name` and `for_validation` apply to the tabular features as in `fit_embedding`. An unsupervised
    embedding keeps every dense column. With `normalize`, each vector is divided by its L2 norm.
    """
    tabular, tabular_points = None, training_set.values
    if training_set.values.shape[1]:
        standard = fit_standard_embedding(training_set)
        tabular = fit_embedding(name, training_set, standard, for_validation=for_validation)
        tabular_points = tabular.transform(training_set.values)
    if name in UNSUPERVISED_EMBEDDINGS:
        standardized = standardize_inputs(
            tabular_points, inputs, table_width=_UNSUPERVISED_TABLE_WIDTH, normalize=normalize
        )
        table = _draw_random_projection(standardized.design.sparse_width, _UNSUPERVISED_TABLE_WIDTH)
        return WideFit(_split_table(table, inputs), tabular, standardized.steps)

    config = _select_config(training_set, inputs)
    # A static embedding replaces the random projection as the unsupervised part of a text.
    needs_projection = any(item.sparse is not None and not item.dense.size for item in inputs)
    projection_width = _RANDOM_PROJECTION_WIDTH if needs_projection else 0
    supervised_width = config.score_count + _MAP_COUNT * config.map_width
    terms = None
    if tabular is not None and name == "neural" and config.score_count:
        terms = AdditiveTerms.from_embedding(tabular, training_set.values)
    standardized = standardize_inputs(
        tabular_points,
        inputs,
        table_width=supervised_width + projection_width,
        normalize=normalize,
        additive_width=config.score_count if terms else 0,
    )
    design, tabular_width = standardized.design, tabular_points.shape[1]
    offset_counts = sum(
        (item.offset_mask for item in inputs if item.offset_mask is not None),
        np.zeros(len(design), np.float32),
    )
    objective = NCAObjective(training_set)
    scores = fit_wide_scores(
        objective,
        design,
        terms.matrix if terms else None,
        score_count=config.score_count,
        tabular_width=tabular_width,
        shift_mask=offset_counts > 0,
    )
    signal = float(np.clip(scores.r2 / config.noiseless_r2, _MIN_SIGNAL, 1))
    maps = _train_maps(objective, design, config, signal)
    weights = np.hstack([scores.weights, maps.weights])
    supervised_table, supervised_matrix = np.split(weights, [design.sparse_width])
    table = np.hstack(
        [supervised_table, _draw_random_projection(design.sparse_width, projection_width)]
    )
    steps = _build_output_steps(
        standardized, supervised_matrix, config, tabular_width=tabular_width, signal=signal
    )
    shifts = scores.shifts
    if config.map_shift_fraction:
        shifts = np.hstack([shifts, config.map_shift_fraction * maps.shifts])
    # The texts of a row share its shift equally.
    offsets = shifts / (standardized.sparse_factor * offset_counts.clip(1)[:, None])
    return WideFit(
        tables=_split_table(table, inputs),
        tabular=terms.append_scores(scores.term_weights) if terms else tabular,
        steps=(*standardized.steps, *steps),
        offsets=offsets if offsets.any() else None,
    )


def _select_config(training_set: TrainingSet, inputs: Sequence[WideInput]) -> _WideConfig:
    """Return the hyperparameters for regression, for a few large classes, or for many classes."""
    if not training_set.class_count:
        return _WideConfig(
            score_count=1,
            map_width=20,
            map_weight=1.2,
            map_signal_exponent=3.0,
            map_shift_fraction=0.0,
            noiseless_r2=0.85,
            normalize_maps=False,
            tabular_weight=0.5,
            component_weight=0.35,
        )
    # A class of texts that is added after training is found mainly by their static embeddings.
    has_static_embedding = any(item.sparse is not None and item.dense.size for item in inputs)
    config = _WideConfig(
        score_count=0,
        map_width=48,
        map_weight=1.0,
        map_shift_fraction=0.4,
        component_weight=0.8 if has_static_embedding else 0.6,
    )
    class_sizes = np.sort(np.unique(training_set.targets, return_counts=True)[1])
    scored_sizes = class_sizes[-_MAX_SCORED_CLASSES:]
    if scored_sizes.sum() < _MIN_SCORED_ROW_FRACTION * len(training_set):
        return config
    return replace(
        config,
        score_count=len(scored_sizes),
        map_width=24,
        map_weight=0.6,
        map_signal_exponent=1.0,
        map_shift_fraction=0.6,
        projection_weight=0.5,
    )


def _train_maps(
    objective: NCAObjective, design: DesignMatrix, config: _WideConfig, signal: float
) -> WideMap:
    """Return the concatenation of the NCA maps, scaled so that its outputs' RMS radius is 1."""
    components = _compute_components(design.dense, config.map_width)

    def train_map(seed: int) -> WideMap:
        return train_wide_map(
            objective,
            design,
            components,
            output_width=config.map_width,
            step_count=max(int(signal * _STEPS_PER_SQRT_ROW * len(design) ** 0.5), _MIN_STEPS),
            normalize=config.normalize_maps,
            seed=seed,
        )

    weights, shifts = map(np.hstack, zip(*map_tasks(train_map, range(_MAP_COUNT)), strict=True))
    radius = compute_radius(design[sample_indices(len(design), _MAX_PCA_ROWS)] @ weights)
    return WideMap(weights / radius, shifts / radius)


def _build_output_steps(
    standardized: StandardizedInputs,
    supervised_matrix: Float32Array,
    config: _WideConfig,
    *,
    tabular_width: int,
    signal: float,
) -> list[Transform]:
    """Return the steps from the standardised columns to the points.

    The dimensions are the scores, the maps, the random projection, the principal components of the
    inputs' dense parts, the tabular points, the unknown fractions and the missing indicators.
    """
    input_width = standardized.steps[-1].get_widths()[1]
    supervised_width, table_width = supervised_matrix.shape[1], standardized.table_columns.shape[1]
    tabular_columns, wide_columns = np.split(standardized.dense_columns, [tabular_width])
    components = _compute_components(
        standardized.design.dense[:, tabular_width:], _MAX_COMPONENT_COUNT
    )
    unsupervised_stop = table_width + components.shape[1]
    copied_columns = np.concatenate(
        [tabular_columns, standardized.unknown_columns, standardized.indicator_columns]
    )
    output_width = unsupervised_stop + len(copied_columns)

    matrix = np.zeros((input_width, output_width))
    matrix[standardized.table_columns, np.arange(table_width)] = 1
    matrix[standardized.dense_columns, :supervised_width] = supervised_matrix
    matrix[standardized.additive_columns, np.arange(len(standardized.additive_columns))] = 1
    matrix[wide_columns, table_width:unsupervised_stop] = components
    matrix[copied_columns, np.arange(unsupervised_stop, output_width)] = 1

    factors = np.ones(output_width)
    factors[: config.score_count] = signal**0.5
    factors[config.score_count : supervised_width] = (
        config.map_weight * signal**config.map_signal_exponent
    )
    factors[supervised_width:table_width] = config.projection_weight
    factors[table_width:unsupervised_stop] = config.component_weight
    factors[unsupervised_stop:][:tabular_width] = config.tabular_weight
    factors[output_width - len(standardized.indicator_columns) :] = _MISSING_INDICATOR_WEIGHT
    steps: list[Transform] = [Linear(matrix), Scale(np.zeros(output_width), factors)]
    if config.normalize_maps:
        start, stop, width = np.array([[config.score_count], [supervised_width], [output_width]])
        steps.insert(1, Normalize(start, stop, width))
    return steps


def _compute_components(dense: Float32Array, max_count: int) -> Float32Array:
    """Return up to `max_count` principal components of the centred rows `dense`, as columns."""
    if not dense.size:
        return np.empty((0, 0), np.float32)
    sample = dense[sample_indices(len(dense), _MAX_PCA_ROWS)]
    return np.asarray(randomized_svd(sample, max_count, n_iter=3, random_state=0)[2].T)


def _draw_random_projection(input_width: int, output_width: int) -> Float32Array:
    """Return a Gaussian matrix that preserves the expected squared distance between rows."""
    matrix = np.random.default_rng(0).standard_normal((input_width, output_width), np.float32)
    return matrix / np.float32(max(output_width, 1) ** 0.5)


def _split_table(
    table: Float32Array, inputs: Sequence[WideInput]
) -> tuple[Float32Array | None, ...]:
    """Return the rows of `table` that belong to each of `inputs`, or None for a vector."""
    sizes = [0 if item.sparse is None else item.sparse.shape[1] for item in inputs]
    tables = np.split(table, np.cumsum(sizes)[:-1])
    return tuple(
        None if item.sparse is None else rows for item, rows in zip(inputs, tables, strict=True)
    )
