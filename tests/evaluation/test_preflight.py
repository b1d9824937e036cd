from dataclasses import replace

import pytest
import torch

from faceage.errors import FaceageError
from faceage.evaluation.preflight import check_before_training
from faceage.vision.age_estimator import AgeEstimator
from tests.helpers import TINY


def test_constant_estimator_stops_run_unless_check_is_disabled(demo_dataset, estimator_directory, tmp_path):
    def run_checks(directory, **overrides):
        check_before_training(
            replace(TINY, evaluate=replace(TINY.evaluate, **{"min_age_separation": 0.5} | overrides)),
            shard_directory=demo_dataset / "acgan",
            estimator_directory=directory,
            api_cache_directory=tmp_path,
        )

    constant_estimator = AgeEstimator.load(estimator_directory / "model")
    torch.nn.init.zeros_(constant_estimator.backbone.network.get_classifier().weight)
    constant_estimator.save(tmp_path / "model")
    run_checks(estimator_directory)
    run_checks(tmp_path, min_age_separation=0)
    with pytest.raises(FaceageError, match=r"0% of the labeled gap.*Raise judge\.steps"):
        run_checks(tmp_path)
    with pytest.raises(FaceageError, match=r"Set evaluate\.judge to another"):
        run_checks(estimator_directory, judge=str(tmp_path))
