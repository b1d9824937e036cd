from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np

from faceage.data.crop_dataset import CropDataset
from faceage.evaluation import scoring
from faceage.evaluation.evaluators import FaceScores
from faceage.evaluation.generator_method import GeneratorMethod
from tests.helpers import build_untrained_generator


def test_each_batch_is_encoded_once_for_all_target_groups(demo_dataset, monkeypatch):
    monkeypatch.setattr(scoring, "BATCH_SIZE", 2)
    faces = CropDataset(demo_dataset / "acgan" / "test")
    method = GeneratorMethod(build_untrained_generator(demo_dataset, "acgan", "paper"), faces)
    rows = np.array([4, 0, 2])
    expected = [method.encode_rows(rows)(method.generator.get_typical_age(group)) for group in range(4)]
    method.encode_rows = Mock(wraps=method.encode_rows)
    evaluators = SimpleNamespace(score_images=lambda batches, crop: FaceScores(*batches * 5))
    scores = scoring.score_outputs(evaluators, faces, method, rows, Mock())
    assert [call.args[0].tolist() for call in method.encode_rows.call_args_list] == [[4, 0], [2]]
    assert np.abs(np.array([scores[group].features for group in range(4)], int) - expected).max() <= 1
