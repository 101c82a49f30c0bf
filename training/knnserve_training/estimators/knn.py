"""scikit-learn estimators that select their model in `fit`, so cross-validation has no leakage."""

from typing import Any

from sklearn.base import ClassifierMixin, RegressorMixin

from knnserve.utils.arrays import FloatArray
from knnserve_training.estimators.base import BaseKNN


class KNNClassifier(ClassifierMixin, BaseKNN):  # type: ignore[misc]
    """A k-nearest-neighbours classifier with built-in metric learning and model selection.

    Prediction accepts missing values, unknown categories and out-of-range numbers.

    Parameters
    ----------
    n_neighbors : int or sequence of int, optional
        The numbers of neighbours to try. By default, those of `search`.
    weights : {"uniform", "distance", "softmax"} or a sequence of them, optional
        The neighbour weightings to try. By default, those of `search`.
    space : str or sequence of str, optional
        The embeddings to try: "standard", "unscaled", "weighted", "whitened", "discriminant",
        "learned", "blended" or "neural". By default, those of `search`.
    search : {"thorough", "quick"}, default="thorough"
        The hyperparameter search.
    categorical_features : sequence of str or int, optional
        The columns of numbers to treat as categorical: names, indices from 0, or a boolean mask.
        Other string, boolean and categorical columns are too, except for free text and titles.
    text_features : sequence of str or int, optional
        The columns to treat as text, besides free text and titles, which are detected.
    vector_features : sequence of str or int, optional
        The columns to treat as vectors, besides equal-length lists of floats, which are detected.
    text_encoder : str or path-like, optional
        A pretrained Model2Vec model for the text features: a Hugging Face name or a directory.
    random_state : int, numpy.random.RandomState or None, default=42
        The random seed for the folds.

    Attributes
    ----------
    n_neighbors_ : int
        The selected number of neighbours.
    weights_ : str
        The selected neighbour weighting.
    space_ : str
        The selected embedding.
    n_features_in_ : int
        The number of features seen by `fit`.
    classes_ : numpy.ndarray of shape (n_classes,)
        The sorted class labels.

    Examples
    --------
    >>> import knnserve
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> classifier = knnserve.KNNClassifier(5, space="standard").fit(X, y)
    >>> classifier.predict(X[[0, 60, 120]]).tolist()
    [0, 1, 2]
    >>> classifier.predict_proba(X[:2]).shape
    (2, 3)
    """

    _task = "classification"

    def predict_proba(self, X: Any) -> FloatArray:
        """Predict the class probabilities of each sample.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            The samples, with the same columns as in `fit`.

        Returns
        -------
        numpy.ndarray of shape (n_samples, n_classes)
            The probabilities, in the order of `classes_`.
        """
        values = self._encode_samples(X)
        return self._predictor.predict_batch(values).probabilities


class KNNRegressor(RegressorMixin, BaseKNN):  # type: ignore[misc]
    """A k-nearest-neighbours regressor with built-in metric learning and model selection.

    A prediction is a weighted mean of the neighbours' targets. Prediction accepts missing values,
    unknown categories and out-of-range numbers.

    Parameters
    ----------
    n_neighbors : int or sequence of int, optional
        The numbers of neighbours to try. By default, those of `search`.
    weights : {"uniform", "distance", "softmax"} or a sequence of them, optional
        The neighbour weightings to try. By default, those of `search`.
    space : str or sequence of str, optional
        The embeddings to try: "standard", "unscaled", "weighted", "whitened", "discriminant",
        "learned", "blended" or "neural". By default, those of `search`.
    search : {"thorough", "quick"}, default="thorough"
        The hyperparameter search.
    categorical_features : sequence of str or int, optional
        The columns of numbers to treat as categorical: names, indices from 0, or a boolean mask.
        Other string, boolean and categorical columns are too, except for free text and titles.
    text_features : sequence of str or int, optional
        The columns to treat as text, besides free text and titles, which are detected.
    vector_features : sequence of str or int, optional
        The columns to treat as vectors, besides equal-length lists of floats, which are detected.
    text_encoder : str or path-like, optional
        A pretrained Model2Vec model for the text features: a Hugging Face name or a directory.
    random_state : int, numpy.random.RandomState or None, default=42
        The random seed for the folds.

    Attributes
    ----------
    n_neighbors_ : int
        The selected number of neighbours.
    weights_ : str
        The selected neighbour weighting.
    space_ : str
        The selected embedding.
    n_features_in_ : int
        The number of features seen by `fit`.

    Examples
    --------
    >>> import knnserve
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> regressor = knnserve.KNNRegressor(space="standard").fit(X[:300], y[:300])
    >>> bool(regressor.score(X[300:], y[300:]) > 0.3)
    True
    """

    _task = "regression"
