"""The methods of `Client` that return evidence: neighbours, votes and SHAP values."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from knnserve.client import queries
from knnserve.client.remote_model import RemoteModel
from knnserve.client.serialization import JsonObject
from knnserve.utils.arrays import FloatArray, IntArray


class EvidenceClient:
    """The base class of `Client`, which fetches the evidence for the predictions of `model`."""

    def __init__(self, model: RemoteModel) -> None:
        self._model = model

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
        X, n_neighbors, same, where
            As for `Model.kneighbors`.

        Returns
        -------
        distances, row_numbers : ndarray of shape (samples, n_neighbors)
            As for `Model.kneighbors`.

        Raises
        ------
        SampleError, ServiceError
            As for `predict`.
        KnnserveError
            If the server rejects `n_neighbors`, `same` or `where`.

        Examples
        --------
        >>> from knnserve import Client
        >>> from sklearn.datasets import load_wine
        >>> with Client(url) as client:
        ...     distances, row_numbers = client.kneighbors(load_wine().data[:2], 3)
        >>> row_numbers.shape
        (2, 3)
        """
        query = partial(queries.build_neighbors_query, n_neighbors, _to_list(same), _to_list(where))
        distances, row_numbers = self._model.fetch_arrays(query, X)
        return distances, row_numbers

    def summarize_votes(
        self,
        X: Any,
        n_neighbors: int | None = None,
        *,
        same: Sequence[str] | str = (),
        where: Sequence[str] | str = (),
    ) -> list[JsonObject]:
        """Total each sample's vote, and the part of it that the nearest neighbours have.

        Parameters
        ----------
        X, n_neighbors, same, where
            As for `kneighbors`.

        Returns
        -------
        list of dict
            One per sample, with the keys that `Model.summarize_votes` describes.

        Raises
        ------
        SampleError, ServiceError, KnnserveError
            As for `kneighbors`.

        Examples
        --------
        >>> from knnserve import Client
        >>> from sklearn.datasets import load_wine
        >>> with Client(url) as client:
        ...     (totals,) = client.summarize_votes(load_wine().data[:1], 3)
        >>> round(totals["listed_weight"], 2), totals["votes"]["class_0"]["count"]
        (0.2, 15)
        """
        query = partial(queries.build_votes_query, n_neighbors, _to_list(same), _to_list(where))
        return list(self._model.fetch_arrays(query, X)[0])

    def explain(self, X: Any, *, label: str | None = None) -> list[JsonObject]:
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
            One explanation per sample, with the keys that `Model.explain` describes.

        Raises
        ------
        SampleError, ServiceError
            As for `predict`.

        Examples
        --------
        >>> from knnserve import Client
        >>> from sklearn.datasets import load_wine
        >>> with Client(url) as client:
        ...     (explanation,) = client.explain(load_wine().data[:1])
        >>> list(explanation)
        ['prediction', 'base', 'contributions', 'unusual', 'contrast']
        """
        return list(self._model.fetch_arrays(queries.build_explanation_query(label), X)[0])


def _to_list(option_value: Sequence[str] | str) -> list[str]:
    return [option_value] if isinstance(option_value, str) else list(option_value)
