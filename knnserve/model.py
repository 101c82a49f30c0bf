"""`Model`: a trained model with its card and a scikit-learn-style Python API."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from knnserve.batch.explanation_columns import ExplanationOptions
from knnserve.batch.output_columns import score_frame
from knnserve.batch.reference_table import export_reference_rows
from knnserve.card import Card, rebuild_feature_entries, render_summary_html
from knnserve.errors import KnnserveError
from knnserve.evidence import EvidencePredictor
from knnserve.inference.abstention import MISSING_MAX_ERROR_MESSAGE
from knnserve.inference.conformal import DEFAULT_COVERAGE
from knnserve.inference.lineage import Lineage
from knnserve.inference.row_ids import RowIds
from knnserve.inference.sample_decoding import decode_samples
from knnserve.inference.state import ModelDefinition, ModelState
from knnserve.io import Frame
from knnserve.schema.validation_policy import parse_validation_policy
from knnserve.utils.arrays import BoolArray, FloatArray

if TYPE_CHECKING:
    import pandas as pd


class Model(EvidencePredictor):
    """A trained model. It is immutable and thread-safe.

    Get one from `knnserve.load` or `knnserve.train`. Its methods match a DataFrame or a list of
    dicts to the features by name, and read a 2-D array in feature order.

    Parameters
    ----------
    state : ModelState
        The reference rows, embedding and calibration.
    card : dict
        The model card.
    points : ndarray of shape (rows, dimensions), optional
        The embedded reference rows, if they are already computed.
    is_lazy : bool, default=False
        Whether to build the search index on first use.

    Attributes
    ----------
    classes_ : ndarray of shape (classes,)
        The classes. Empty for regression.
    card : dict
        The model card. No prediction depends on it.

    Examples
    --------
    >>> import knnserve
    >>> model = knnserve.train(search="quick").model  # The built-in wine data set.
    >>> model.classes_.tolist()
    [0, 1, 2]
    """

    def __init__(
        self,
        state: ModelState,
        card: Card,
        points: FloatArray | None = None,
        *,
        is_lazy: bool = False,
    ) -> None:
        super().__init__(state, points, is_lazy=is_lazy)
        self.card = card
        self.lineage = Lineage()

    def __reduce__(self) -> tuple[type["Model"], tuple[ModelState, Card]]:
        return Model, (self.state, self.card)

    def __repr__(self) -> str:
        return f"<knnserve.Model {self.card['name']!r}, version {self.card['version']}>"

    def _repr_html_(self) -> str:
        return render_summary_html(self.card)

    def tolerating(self, tolerate: str | Iterable[str] | None) -> "Model":
        """Return this model with another validation policy.

        Parameters
        ----------
        tolerate : str, iterable of str or None
            The inputs to accept and flag: any of "categories" (unknown categories), "gaps"
            (missing values) and "limits" (out-of-range numbers), or "all", or "none". It replaces
            the setting from training.

        Returns
        -------
        Model
            A copy that uses the same search index, or this model if `tolerate` is None.

        Raises
        ------
        KnnserveError
            If `tolerate` has any other value.

        Examples
        --------
        >>> import knnserve
        >>> model = knnserve.train(search="quick").model
        >>> model.tolerating("gaps").predict([[13.0] + [None] * 12]).shape
        (1,)
        """
        if tolerate is None:
            return self
        policy = parse_validation_policy(tolerate)
        definition = self.state.definition.replace_validation_policy(policy)
        model = self._copy_with_definition(definition)
        vars(model).pop("sample_validator", None)  # This cached property depends on the schema.
        model.schema = definition.schema
        model.card = self.card.copy()
        model.card["features"] = rebuild_feature_entries(self.card, model.schema.features)
        return model

    def with_rates(
        self, *, max_error: float | None = None, outlier_rate: float | None = None
    ) -> "Model":
        """Return this model with another default `max_error` or `outlier_rate`.

        Parameters
        ----------
        max_error, outlier_rate : float, optional
            As for `predict_abstention`.

        Returns
        -------
        Model
            A copy that uses the same search index. Its `card` still describes this model.

        Raises
        ------
        KnnserveError
            If a rate is not between 0 and 1, or the model cannot apply `max_error`.

        Examples
        --------
        >>> import knnserve
        >>> knnserve.train(search="quick").model.with_rates(max_error=0.1).max_error
        0.1
        """
        if max_error is None and outlier_rate is None:
            return self
        self.check_rates(max_error, outlier_rate)
        definition = replace(
            self.state.definition,
            max_error=self.max_error if max_error is None else float(max_error),
            outlier_rate=float(outlier_rate or self.outlier_rate),
        )
        model = self._copy_with_definition(definition)
        model._set_rates(definition.max_error, definition.outlier_rate)
        return model

    def _copy_with_definition(self, definition: ModelDefinition) -> "Model":
        """Return a copy that bypasses `__init__` and reuses the index."""
        model = object.__new__(type(self))
        vars(model).update(vars(self))
        model.state = replace(self.state, definition=definition)
        return model

    def predict(self, X: Any) -> NDArray[Any]:
        """Predict the class or regression value of each sample.

        Parameters
        ----------
        X : DataFrame, list of dict, or array-like of shape (samples, features)
            The samples.

        Returns
        -------
        ndarray of shape (samples,)
            Entries of `classes_`, or regression values.

        Raises
        ------
        SampleError
            If a sample fails validation.

        Examples
        --------
        >>> import knnserve
        >>> from sklearn.datasets import load_wine
        >>> model = knnserve.train(search="quick").model
        >>> model.predict(load_wine().data[[0, -1]]).tolist()
        [0, 2]
        """
        predictions = self.predict_batch(decode_samples(self, X)).predictions
        return self.classes_[predictions] if self.classes else predictions

    def predict_proba(self, X: Any) -> FloatArray:
        """Predict the class probabilities of each sample.

        Parameters
        ----------
        X : DataFrame, list of dict, or array-like of shape (samples, features)
            The samples.

        Returns
        -------
        ndarray of shape (samples, classes)
            Each class's fraction of the weighted vote, in the order of `classes_`.

        Raises
        ------
        SampleError
            If a sample fails validation.
        KnnserveError
            If this is a regression model.

        Examples
        --------
        >>> import knnserve
        >>> from sklearn.datasets import load_wine
        >>> model = knnserve.train(search="quick").model
        >>> model.predict_proba(load_wine().data[:1]).round(2).tolist()
        [[1.0, 0.0, 0.0]]
        """
        if not self.classes:
            raise KnnserveError("a regression model has no class probabilities. Use predict.")
        return self.predict_batch(decode_samples(self, X)).probabilities

    def predict_abstention(
        self, X: Any, *, max_error: float | None = None, outlier_rate: float | None = None
    ) -> BoolArray:
        """Predict which samples a person should decide.

        Parameters
        ----------
        X : DataFrame, list of dict, or array-like of shape (samples, features)
            The samples.
        max_error : float, optional
            The bound, at 90% confidence, on the error rate of the samples that do not abstain.
            The default is the model's, from training.
        outlier_rate : float, optional
            The fraction of ordinary samples that are flagged as outliers, which always abstain.
            The default is the model's.

        Returns
        -------
        ndarray of bool, shape (samples,)
            True where the model abstains.

        Raises
        ------
        SampleError
            If a sample fails validation.
        KnnserveError
            If a rate is invalid, no `max_error` applies, or this is a regression model.

        Examples
        --------
        >>> import knnserve
        >>> from sklearn.datasets import load_wine
        >>> model = knnserve.train(search="quick").model
        >>> model.predict_abstention(load_wine().data[:2], max_error=0.1).tolist()
        [False, False]
        """
        self.check_rates(max_error, outlier_rate)
        if max_error is None and self.max_error is None:
            raise KnnserveError(MISSING_MAX_ERROR_MESSAGE)
        values = decode_samples(self, X)
        return self.predict_batch(values, max_error=max_error, outlier_rate=outlier_rate).abstain

    def predict_table(
        self,
        frame: Frame,
        *,
        proba: bool = False,
        coverage: float = DEFAULT_COVERAGE,
        max_error: float | None = None,
        outlier_rate: float | None = None,
        neighbors: int = 0,
        same: Sequence[str] | str = (),
        where: Sequence[str] | str = (),
        explain: bool = False,
    ) -> Frame:
        """Return a copy of `frame` with the output columns of `knnserve predict` appended.

        Parameters
        ----------
        frame : DataFrame
            The samples.
        proba : bool, default False
            Whether to add class probabilities and prediction sets.
        coverage : float, default 0.9
            The nominal coverage of the prediction sets or intervals, between 0 and 1.
        max_error, outlier_rate : float, optional
            As for `predict_abstention`. If a `max_error` applies, it adds the column `abstain`.
        neighbors : int, default 0
            The number of neighbours to add columns for, at most 256.
        same, where : str or sequence of str, optional
            A filter as in `kneighbors`. It adds the column `filtered_prediction`.
        explain : bool, default False
            Whether to add the explanation columns.

        Returns
        -------
        DataFrame
            Of the same library as `frame`. A row that fails validation has a null prediction and
            a message in `error`.

        Raises
        ------
        SampleError
            If `frame` lacks a required column.
        KnnserveError
            If an option is invalid, or `proba` is set for a regression model.

        Examples
        --------
        >>> import knnserve
        >>> from sklearn.datasets import load_wine
        >>> model = knnserve.train(search="quick").model
        >>> model.predict_table(load_wine(as_frame=True).data[:2])["prediction"].tolist()
        [0, 0]
        """
        options = ExplanationOptions(
            neighbor_count=neighbors, same=same, where=where, explain=explain
        )
        model = self.with_rates(max_error=max_error, outlier_rate=outlier_rate)
        return score_frame(
            model, frame, proba=proba, coverage=coverage, explanation_options=options
        )

    def export_rows(self, *, row_store: str | os.PathLike[str] | None = None) -> "pd.DataFrame":
        """Return the reference rows as a labelled table, as `knnserve export` writes it.

        Parameters
        ----------
        row_store : str or path-like, optional
            A row store whose changes are applied: a SQLite file, or a PostgreSQL URL.

        Returns
        -------
        DataFrame
            The features, the metadata columns, the target and each row's ID in `knnserve_id`, in
            order of row number. Dates are ISO 8601 strings.

        Raises
        ------
        KnnserveError
            If `row_store` cannot be read, or has never served this model.

        Examples
        --------
        >>> import knnserve
        >>> frame = knnserve.train(search="quick").model.export_rows()
        >>> len(frame), frame.columns[-3:].tolist()
        (151, ['proline', 'target', 'knnserve_id'])
        """
        if row_store is None:
            state, row_ids = self.state, RowIds.from_state(self.state).to_list()
        else:
            from knnserve.row_store.replay import replay_row_store

            state, row_ids, *_ = replay_row_store(self, row_store)
        return export_reference_rows(state, row_ids, self.card["columns"])
