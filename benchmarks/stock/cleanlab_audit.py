"""The usual audit: cleanlab on 5-fold logistic regression."""

import numpy as np
from cleanlab.filter import find_label_issues
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits


def flagged_by_cleanlab(
    features: NDArray[np.float32], labels: NDArray[np.int32], regularisation: float
) -> NDArray[np.bool_]:
    model = LogisticRegression(C=regularisation, max_iter=300)
    scaled = StandardScaler().fit_transform(features)
    with threadpool_limits(1):  # more threads make these small fits slower
        probabilities = cross_val_predict(model, scaled, labels, cv=5, method="predict_proba")
    return find_label_issues(labels, probabilities, n_jobs=1)
