"""An import path of the script that MLflow models of format 1 store."""

from ..vision.age_estimator import AgeEstimator


class Judge(AgeEstimator):
    """`AgeEstimator` under the names that the script uses."""

    estimate = AgeEstimator.estimate_ages
