"""The methods of `Model` that return evidence: neighbours, votes and SHAP values."""

from collections.abc import Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knnserve.errors import KnnserveError, format_value
from knnserve.explain.explanations import Explanation, explain_batch, serialize_explanations
from knnserve.filtering.filtered_search import find_filtered_neighbors, search_matching_rows
from knnserve.filtering.filters import (
    NeighborFilter,
    extract_sample_filter_values,
    extract_table_filter_values,
    parse_filter,
)
from knnserve.inference.predictor import Predictor
from knnserve.inference.sample_decoding import decode_samples
from knnserve.io import collect_input, convert_frame_to_table, is_frame
from knnserve.responses.votes import serialize_vote_totals
from knnserve.utils.arrays import FloatArray, IntArray
from knnserve.validation.raw_texts import extract_texts


class EvidencePredictor(Predictor):
    """A `Predictor` that takes Python input and returns the evidence for its predictions."""

    def kneighbors(
        self,
        X: Any,
        n_neighbors: int | None = None,
        *,
        same: Sequence[str] | str = (),
        where: Sequence[str] | str = (),
    ) -> tuple[FloatArray, IntArray]:
        """Find the nearest reference rows of each sample.

        Parameters
        ----------
        X : DataFrame, list of dict, or array-like of shape (samples, features)
            The samples.
        n_neighbors : int, optional
            The number of neighbours per sample. The default is the model's K.
        same : str or sequence of str, optional
            The columns in which a neighbour must have the same value as the sample.
        where : str or sequence of str, optional
            The conditions that a neighbour must match, such as "sold>=2024-01-01".

        Returns
        -------
        distances : ndarray of shape (samples, n_neighbors)
            In ascending order. Padded with infinity if too few rows match the filter.
        row_numbers : ndarray of shape (samples, n_neighbors)
            The neighbours' row numbers in the training table. Padded with -1.

        Raises
        ------
        SampleError
            If a sample fails validation, or lacks a column in `same`.
        KnnserveError
            If `n_neighbors`, `same` or `where` is invalid.

        Examples
        --------
        >>> import knnserve
        >>> from sklearn.datasets import load_wine
        >>> model = knnserve.train(search="quick").model
        >>> distances, row_numbers = model.kneighbors(load_wine().data[:2], 3, where="alcohol<13")
        >>> row_numbers.shape
        (2, 3)
        """
        count = self._resolve_neighbor_count(n_neighbors)
        neighbor_filter = parse_filter(self.filter_columns, same, where)
        X = collect_input(X)
        values = decode_samples(self, X)
        result: Sequence[NDArray[Any]]
        if neighbor_filter.same:
            result = find_filtered_neighbors(
                self,
                values,
                neighbor_filter,
                neighbor_count=count,
                filter_values=_extract_filter_values(neighbor_filter, X),
                with_vote=False,
            )
        elif neighbor_filter.where:
            result = search_matching_rows(self, values, neighbor_filter.where, count)
        else:
            batch = self.predict_batch(values, neighbor_count=count)
            result = batch.neighbors, batch.distances
        neighbor_indices, distances = result[0], result[1]
        return distances, self._padded_row_numbers.take(neighbor_indices, mode="wrap")

    @cached_property
    def _padded_row_numbers(self) -> IntArray:
        """The row numbers followed by -1, so that the padding index -1 maps to row number -1."""
        return np.append(self.state.row_numbers, -1)

    def summarize_votes(
        self,
        X: Any,
        n_neighbors: int | None = None,
        *,
        same: Sequence[str] | str = (),
        where: Sequence[str] | str = (),
    ) -> list[dict[str, Any]]:
        """Total each sample's vote, and the part of it that the nearest neighbours have.

        Parameters
        ----------
        X, n_neighbors, same, where
            As for `kneighbors`. With a filter, the vote is that of the matching rows.

        Returns
        -------
        list of dict
            Each has `listed_weight`, the fraction of the vote that `n_neighbors` rows have. For
            classification, `votes` maps each label to its `count` of voting rows, its `weight`
            (the probability) and its `listed_weight`.

        Raises
        ------
        SampleError, KnnserveError
            As for `kneighbors`.

        Examples
        --------
        >>> import knnserve
        >>> from sklearn.datasets import load_wine
        >>> model = knnserve.train(search="quick").model
        >>> (totals,) = model.summarize_votes(load_wine().data[:1], 3)
        >>> round(totals["listed_weight"], 2), totals["votes"]["class_0"]["count"]
        (0.2, 15)
        """
        count = self._resolve_neighbor_count(n_neighbors)
        neighbor_filter = parse_filter(self.filter_columns, same, where)
        X = collect_input(X)
        values = decode_samples(self, X)
        if not neighbor_filter.is_active:
            batch = self.predict_batch(values, neighbor_count=count, with_vote_counts=True)
            return serialize_vote_totals(self, batch)
        filter_values = _extract_filter_values(neighbor_filter, X)
        filtered = find_filtered_neighbors(
            self, values, neighbor_filter, neighbor_count=count, filter_values=filter_values
        )
        return serialize_vote_totals(self, filtered)

    def explain(self, X: Any, *, label: str | None = None) -> list[Explanation]:
        """Explain the prediction for each sample with Shapley values.

        Parameters
        ----------
        X : DataFrame, list of dict, or array-like of shape (samples, features)
            The samples.
        label : str, optional
            The class whose probability is explained. The default is the predicted class.

        Returns
        -------
        list of dict
            Each has `prediction`, `base`, `contributions` (the Shapley values by feature name),
            `unusual` (the features that make the sample an outlier) and, for classification,
            `contrast` (the nearest row of another class). `base` and the contributions sum to the
            explained class's probability, or to the regression value. With text features,
            `token_contributions` divides each one's contribution among its tokens.

        Raises
        ------
        SampleError
            If a sample fails validation.

        Examples
        --------
        >>> import knnserve
        >>> from sklearn.datasets import load_wine
        >>> model = knnserve.train(search="quick").model
        >>> (explanation,) = model.explain(load_wine().data[:1])
        >>> round(explanation["base"] + sum(explanation["contributions"].values()), 2)
        1.0
        """
        X = collect_input(X)
        values, texts = decode_samples(self, X), extract_texts(self.schema, X)
        return serialize_explanations(self, explain_batch(self, values, texts=texts, label=label))

    def _resolve_neighbor_count(self, n_neighbors: int | None) -> int:
        """Validate `n_neighbors`, whose default is K."""
        count = self.k if n_neighbors is None else n_neighbors
        row_count = self.row_count
        # Testing for `int` first avoids the slower check against the abstract base class.
        if not isinstance(count, (int, Integral)) or not 1 <= count <= row_count:
            raise KnnserveError(
                f"expected n_neighbors from 1 to {row_count}, found {format_value(count)}"
            )
        return int(count)


def _extract_filter_values(neighbor_filter: NeighborFilter, X: Any) -> FloatArray | None:
    """Encode the filter's non-feature columns from `X`, or return None if it has none."""
    if not neighbor_filter.non_feature_columns:
        return None
    if is_frame(X):
        return extract_table_filter_values(neighbor_filter, convert_frame_to_table(X))
    return extract_sample_filter_values(neighbor_filter, X)
