"""`Client`: an HTTP client for a running server, with the same methods as `Model`."""

from typing import Any, Self, cast
from urllib.parse import quote

from numpy.typing import NDArray

from knnserve.card import Card
from knnserve.client import queries
from knnserve.client.connection import Connection
from knnserve.client.evidence import EvidenceClient
from knnserve.client.remote_model import RemoteModel
from knnserve.client.serialization import JsonObject, encode_samples
from knnserve.io import collect_input
from knnserve.io.table import format_cell
from knnserve.utils.arrays import BoolArray, FloatArray


class Client(EvidenceClient):
    """A thread-safe client for a running server. Use it as a context manager, or call `close`.

    A large `X` is split into several requests. If the model is reloaded between them, the call
    restarts, so all results come from one model version.

    Parameters
    ----------
    url : str
        The server's base URL. If the server has several models, end it with `/models/NAME`.
    key : str, optional
        The API key, which is sent as a bearer token.
    timeout : float, default 60
        The timeout in seconds for connecting, and for each read or write.
    retries : int, default 5
        The maximum number of retries of a request after a 503 response, and of restarts of a call
        after a model reload.

    Examples
    --------
    >>> with Client(url) as client:
    ...     client.card["name"]
    'wine'
    """

    def __init__(
        self, url: str, key: str | None = None, *, timeout: float = 60.0, retries: int = 5
    ) -> None:
        self._connection = Connection(url, key, timeout, retries)
        super().__init__(RemoteModel(self._connection))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection pool. The client cannot send requests afterwards.

        Examples
        --------
        >>> client = Client(url)
        >>> client.close()
        """
        self._connection.close()

    @property
    def card(self) -> Card:
        """The model card. It is fetched on first use, and again after a model reload."""
        return self._model.card

    @property
    def classes_(self) -> NDArray[Any]:
        """The classes, shape (classes,). Empty for regression."""
        return queries.to_label_array([entry["value"] for entry in self.card["classes"]])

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
        ServiceError
            If the server does not respond, rejects the key, or stays busy.

        Examples
        --------
        >>> from sklearn.datasets import load_wine
        >>> with Client(url) as client:
        ...     client.predict(load_wine().data[[0, -1]]).tolist()
        [0, 2]
        """
        return self._model.fetch_arrays(queries.PREDICTION_QUERY, X)[0]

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
        SampleError, ServiceError
            As for `predict`.
        KnnserveError
            If the model is a regression model.

        Examples
        --------
        >>> from sklearn.datasets import load_wine
        >>> with Client(url) as client:
        ...     client.predict_proba(load_wine().data[:1]).round(2).tolist()
        [[1.0, 0.0, 0.0]]
        """
        return self._model.fetch_arrays(queries.PROBABILITY_QUERY, X)[0]

    def predict_abstention(
        self, X: Any, *, max_error: float | None = None, outlier_rate: float | None = None
    ) -> BoolArray:
        """Predict which samples a person should decide.

        Parameters
        ----------
        X, max_error, outlier_rate
            As for `Model.predict_abstention`.

        Returns
        -------
        ndarray of bool, shape (samples,)
            True where the model abstains.

        Raises
        ------
        SampleError, ServiceError
            As for `predict`.
        KnnserveError
            If a rate is invalid, no `max_error` applies, or the model is a regression model.

        Examples
        --------
        >>> from sklearn.datasets import load_wine
        >>> with Client(url) as client:
        ...     client.predict_abstention(load_wine().data[:2], max_error=0.1).tolist()
        [False, False]
        """
        query = queries.build_abstention_query(max_error, outlier_rate)
        return self._model.fetch_arrays(query, X)[0]

    def add_rows(self, X: Any, y: Any = None, *, force: bool = False) -> JsonObject:
        """Add labelled rows to the served model, and replace those whose ID it has.

        The rows are sent in one request, so either all are committed or none. The server needs a
        row store, and `key` must be a write key.

        Parameters
        ----------
        X : DataFrame, list of dict, or array-like of shape (samples, features)
            The samples, with the model's ID column and other metadata columns if it has any.
        y : array-like of shape (samples,), optional
            The targets. By default they are in `X`, under the target's name.
        force : bool, default False
            Whether to skip the checks for probable mistakes, such as a mistyped label.

        Returns
        -------
        dict
            `ids` has each row's ID, and `revision` the row store's revision after the write.

        Raises
        ------
        SampleError
            If a row fails validation or a check.
        TooLargeError
            If the rows exceed the server's limits for one request.
        ServiceError
            If the server does not respond, rejects the key, or cannot store the rows.

        Examples
        --------
        >>> from sklearn.datasets import load_wine
        >>> with Client(url, key=write_key) as client:  # doctest: +SKIP
        ...     client.add_rows(load_wine().data[:1], [2])["revision"]
        1
        """
        self._model.invalidate_card()  # A reloaded model may have other columns.
        samples = self._model.serializer.serialize_labelled_samples(collect_input(X), y)
        route = "rows?force=true" if force else "rows"
        return self._send_write("POST", route, encode_samples(samples))

    def delete_row(self, row_id: str | int) -> JsonObject:
        """Delete a written or trained row from the served model.

        Parameters
        ----------
        row_id : str or int
            The row's ID. If the model has no ID column, a trained row's ID is its row number.

        Returns
        -------
        dict
            `revision` has the row store's revision after the deletion.

        Raises
        ------
        ServiceError
            As for `add_rows`. Its `status` is 404 if no row has the ID.

        Examples
        --------
        >>> with Client(url, key=write_key) as client:  # doctest: +SKIP
        ...     client.delete_row(7)
        {'revision': 2}
        """
        # An unescaped "." or ".." would be resolved as a relative path.
        path = f"rows/{quote(format_cell(row_id), safe='').replace('.', '%2E')}"
        return self._send_write("DELETE", path)

    def fetch_drift(self) -> JsonObject:
        """Fetch the drift report of the samples that the server has received recently.

        Returns
        -------
        dict
            The keys of `detect_drift`'s report, plus `window_seconds` and `rejected`.

        Raises
        ------
        ServiceError
            As for `predict`. Its `status` is 404 if drift monitoring is off.

        Examples
        --------
        >>> with Client(url) as client:
        ...     client.fetch_drift()["window_seconds"]
        3600
        """
        return cast(JsonObject, self._connection.fetch_json("GET", "drift"))

    def _send_write(self, method: str, route: str, body: bytes | None = None) -> JsonObject:
        result = self._connection.fetch_json(method, route, body)
        self._model.invalidate_card()  # The write may have added or removed a class.
        return cast(JsonObject, result)
