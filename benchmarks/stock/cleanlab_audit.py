"""The usual audit: cleanlab on 5-fold logistic regression."""

import numpy as np
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

REGULARISATIONS = (0.001, 0.01, 0.1)


def flagged_by_cleanlab(
    features: NDArray[np.float32], labels: NDArray[np.int32], regularisation: float
) -> NDArray[np.bool_]:
    return find_label_issues(labels, _held_out(features, labels, regularisation), n_jobs=1)


def ranked_by_cleanlab(
    features: NDArray[np.float32], labels: NDArray[np.int32], regularisation: float
) -> NDArray[np.intp]:
    """The most suspect first."""
    return np.argsort(get_label_quality_scores(labels, _held_out(features, labels, regularisation)))


def predicted_after_cleanlab(
    features: NDArray[np.float32],
    labels: NDArray[np.int32],
    others: NDArray[np.float32],
    regularisation: float,
) -> NDArray[np.int32]:
    """The classes of `others`, by a logistic regression on the images that cleanlab does not flag."""
    kept, scaler = ~flagged_by_cleanlab(features, labels, regularisation), StandardScaler().fit(features)
    model = LogisticRegression(C=regularisation, max_iter=300).fit(
        scaler.transform(features[kept]), labels[kept]
    )
    return model.predict(scaler.transform(others))


def _held_out(
    features: NDArray[np.float32], labels: NDArray[np.int32], regularisation: float
) -> NDArray[np.float64]:
    model = LogisticRegression(C=regularisation, max_iter=300)
    scaled = StandardScaler().fit_transform(features)
    with threadpool_limits(1):  # more threads make these small fits slower
        return cross_val_predict(model, scaled, labels, cv=5, method="predict_proba")
