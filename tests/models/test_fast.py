import copy

import numpy as np
import pytest
import torch

from faceage.data.crop_dataset import CropDataset
from faceage.errors import FaceageError
from faceage.models.fast.encoder import Encoder
from faceage.models.fast.gan import FastGan
from faceage.models.fast.generator import DETAIL, FLOW_SCALE, SHADING, apply_edit_map
from faceage.runtime.tensors import normalize_images
from faceage.training.samplers import MatchedPairSampler
from faceage.training.step import TrainStep
from tests.helpers import FAST, TINY, build_untrained_generator


@pytest.fixture
def faces(demo_dataset):
    return normalize_images(
        torch.from_numpy(CropDataset(demo_dataset / "acgan" / "test").load_images(range(4)))
    )


@torch.no_grad()
def test_encoder_matches_resnet18():
    from faceage.vision.backbone import Backbone

    backbone = Backbone("resnet18.a1_in1k", False, features_only=True, zero_init_last=False)
    backbone(torch.randn(4, 3, 64, 64))  # Gives its normalization layers some statistics.
    (encoder := Encoder()).load_resnet_weights(backbone.network)
    images = torch.rand(2, 3, 64, 64) * 2 - 1
    for actual, expected in zip(encoder.extract_features(images), backbone(images)[1:4], strict=True):
        torch.testing.assert_close(
            actual, expected / expected.square().mean(1, keepdim=True).sqrt(), atol=1e-3, rtol=1e-3
        )


@torch.no_grad()
@pytest.mark.parametrize("size", [32, 36, 100])
def test_untrained_generator_is_the_identity_at_any_size(size):
    images = torch.rand(1, 3, size, size) * 2 - 1
    generator = FastGan(FAST["acgan"], size, TINY.bucket.acgan).generator
    torch.testing.assert_close(generator(images, torch.tensor([80.0])).images, images, atol=1e-4, rtol=0)


@torch.no_grad()
def test_edit_maps_are_zero_without_a_gap_and_additive(demo_dataset, faces):
    generator = build_untrained_generator(demo_dataset, "acgan", "fast").network

    def predict_edit_map(start, target):
        return generator.edit_predictor(
            faces, generator.encoder(faces), torch.full((4,), start), torch.full((4,), target)
        )[0]

    assert not predict_edit_map(40.0, 40.0).any() and predict_edit_map(25.0, 70.0).abs().mean() > 0.01
    torch.testing.assert_close(
        predict_edit_map(25.0, 44.0) + predict_edit_map(44.0, 70.0),
        predict_edit_map(25.0, 70.0),
        atol=1e-4,
        rtol=0,
    )


@torch.no_grad()
def test_two_domain_edit_is_applied_fully_or_not_at_all(demo_dataset, faces):
    generator = build_untrained_generator(demo_dataset, "cyclegan", "fast").network

    def generate_images(source_age, target):
        generator.edit_predictor.age_regressor.forward = lambda features: torch.full((4,), float(source_age))
        return generator(faces, torch.full((4,), float(target))).images

    assert generate_images(30, 70).equal(generate_images(5, 70)) and generate_images(30, 7).equal(
        generate_images(80, 7)
    )
    assert (generate_images(30, 70) - faces).abs().mean() > 0.01
    torch.testing.assert_close(
        torch.stack([generate_images(65, 70), generate_images(5, 7)]),
        torch.stack([faces] * 2),
        atol=1e-4,
        rtol=0,
    )


@pytest.mark.parametrize("image_size", [40, 120])
def test_edit_map_scales_to_a_larger_image(image_size):
    images, edit_map = torch.rand(1, 3, image_size, image_size), torch.zeros(1, 7, 40, 40)
    edit_map[:, 0], edit_map[:, SHADING] = 2 / 40 / FLOW_SCALE, -0.5
    step = image_size // 40
    expected = (images[..., step:] + 1) / 2 - 1
    torch.testing.assert_close(apply_edit_map(images, edit_map)[..., :-step], expected, atol=1e-4, rtol=0)


def test_smoothing_removes_low_contrast_lines_only():
    images, edit_map = torch.zeros(1, 3, 40, 40), torch.zeros(1, 7, 40, 40)
    images[..., 10], images[..., 30], edit_map[:, DETAIL] = -0.05, -1, -9
    faint, strong = (apply_edit_map(images, edit_map) / images)[0, 0, 20, [10, 30]]
    assert faint < 0.5 and strong > 0.9


def test_smoothing_removes_lines_finer_than_the_map_and_keeps_grain_and_edges():
    images, edit_map = torch.zeros(1, 3, 160, 160), torch.zeros(1, 7, 40, 40)
    grain = 0.005 * (-1) ** torch.arange(20.0)
    images[..., 20], images[..., 50:70], images[..., 120:], edit_map[:, DETAIL] = -0.2, grain, -1, -9
    row = apply_edit_map(images, edit_map)[0, 0, 80]
    assert row[20] - row[[17, 23]].mean() > -0.06
    torch.testing.assert_close(row[55:65], grain[5:15], atol=1e-3, rtol=0)
    assert row[119] - row[120] > 0.8


@torch.no_grad()
def test_whitened_features_have_zero_mean_and_unit_power(faces):
    (encoder := Encoder()).fit_whitening(faces)
    for level in encoder(faces):
        assert level.mean((0, 2, 3)).abs().max() < 0.01 and abs(level.square().mean() - 1) < 0.05


def test_matched_pairs_cross_age_groups_and_are_more_similar_than_random_pairs(demo_dataset, monkeypatch):
    dataset = CropDataset(demo_dataset / "acgan" / "train")

    def compute_pair_distance():
        first, ages, second, others = MatchedPairSampler(dataset, 200, seed=0)(step=0)
        assert (np.digitize(ages, [31, 41, 51]) != np.digitize(others, [31, 41, 51])).all()
        return (first.float() - second)[:, 26:30, 18:30].mean((1, 2)).abs().mean()

    matched = compute_pair_distance()
    monkeypatch.setattr("faceage.training.samplers.PARTNER_CANDIDATE_COUNT", 1)
    assert matched < 0.6 * compute_pair_distance()


def test_step_updates_the_predictor_and_its_ema_but_not_the_encoder(faces):
    gan = FastGan(FAST["acgan"], 48, TINY.bucket.acgan)
    before, train_step = copy.deepcopy(gan.generator), TrainStep(gan, torch.device("cpu"), "float32")
    for step in range(3):
        train_step([faces[:2], torch.tensor([20.0, 30]), faces[2:], torch.tensor([60.0, 70])], step)
    assert gan.generator.encoder.stem.weight.equal(before.encoder.stem.weight)
    assert (
        0
        < gan.generator.edit_predictor.appearance_weights.norm()
        < gan.edit_predictor.appearance_weights.norm()
    )


def test_initialize_from_generator_requires_the_same_architecture(demo_dataset):
    gan, earlier = (
        FastGan(FAST["acgan"], 48, TINY.bucket.acgan),
        build_untrained_generator(demo_dataset, "acgan", "fast").network,
    )
    gan.initialize_from_generator(earlier)
    assert gan.edit_predictor.appearance_weights.equal(earlier.edit_predictor.appearance_weights)
    with pytest.raises(FaceageError, match="another recipe"):
        gan.initialize_from_generator(build_untrained_generator(demo_dataset, "acgan").network)


@torch.no_grad()
def test_known_source_age_replaces_the_estimate(demo_dataset, faces):
    generator = build_untrained_generator(demo_dataset, "acgan", "fast").network
    features = generator.encode(faces)
    ages = torch.full((4,), 25.0)
    torch.testing.assert_close(
        generator.decode(features, ages, source_ages=ages).images, faces, atol=1e-4, rtol=0
    )
    assert (generator.decode(features, ages).images - faces).abs().mean() > 0.005
