import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from faceage.models.acgan import Acgan, AcganDiscriminator, AttentionBlock, compute_attention_loss
from faceage.models.base import GeneratorOutput
from faceage.settings import BucketSettings, PaperAcganSettings
from faceage.settings.ablations import ABLATIONS
from tests.helpers import TINY, compute_phase_losses, count_parameters

GROUPS = BucketSettings().acgan


@pytest.fixture(scope="module")
def paper_gan():
    return Acgan(PaperAcganSettings(), 256, GROUPS)


def test_parameter_counts_match_the_papers_tables(paper_gan):
    def count_layer(inputs, outputs, kernel):  # Weights, and the normalisation's scale and shift.
        return inputs * outputs * kernel**2 + 2 * outputs

    block = 2 * count_layer(128, 128, 3) + (128 * 8 + 8) + (8 * 128 + 128)
    encoder = (
        count_layer(3, 32, 9)
        + count_layer(32, 64, 4)
        + count_layer(64, 128, 4)
        + 4 * block
        + 2 * count_layer(128, 128, 3)
    )
    decoder = count_layer(132, 64, 4) + count_layer(64, 32, 4) + (32 * 3 * 81 + 3) + (32 * 81 + 1)
    shared = (
        count_layer(3, 64, 4)
        + count_layer(68, 128, 4)
        + count_layer(128, 256, 4)
        + count_layer(256, 512, 4)
        + count_layer(512, 1024, 4)
    )
    counts = [count_parameters(network) for network in (paper_gan.generator, *paper_gan.discriminators)]
    assert counts == [
        encoder + decoder,
        shared + count_layer(1024, 2048, 4) + 2048 * 16 + 1,
        shared + 1024 * 16 + 1,
    ]
    assert [float(f"{count / 1e6:.3g}") for count in counts] == [1.84, 44.7, 11.2]


@torch.no_grad()
def test_output_shapes_at_256_pixels(paper_gan):
    images, groups = torch.rand(2, 3, 256, 256) * 2 - 1, torch.tensor([0, 3])
    outputs, masks = paper_gan.generator(images, groups)
    assert (outputs.shape, masks.shape) == ((2, 3, 256, 256), (2, 1, 256, 256))
    assert outputs.abs().max() <= 1 and masks.min() >= 0 and masks.max() <= 1
    global_discriminator, local_discriminator = paper_gan.discriminators
    assert global_discriminator(images, groups).shape == (2, 1, 2, 2)
    assert local_discriminator(images[..., :128, :128], groups).shape == (2, 1, 2, 2)


@pytest.mark.parametrize("size", [32, 36, 48, 64, 100, 128])
def test_losses_are_finite_at_any_size_with_batch_size_1(size):
    images, groups = torch.rand(1, 3, size, size), torch.tensor([0])
    phases = compute_phase_losses(Acgan(TINY.acgan, size, GROUPS), [images, groups, images, groups + 1])
    assert [bool(phase.loss.isfinite()) for phase in phases] == [True, True]


@torch.no_grad()
def test_target_age_changes_the_output():
    generator = Acgan(TINY.acgan, 32, GROUPS).generator
    young, old = generator(torch.rand(1, 3, 32, 32).repeat(2, 1, 1, 1), torch.tensor([0, 3])).images
    assert (young - old).abs().mean() > 1e-3


@pytest.mark.parametrize(("mask_bias", "expected"), [(50.0, 0.5), (-50.0, math.tanh(0.75))])
@torch.no_grad()
def test_mask_blends_the_input_with_the_shortcut_sum(mask_bias, expected):
    generator = Acgan(TINY.acgan, 32, GROUPS).generator
    generator.output.weight.zero_()
    generator.output.bias.copy_(torch.tensor([0.25, 0.25, 0.25, mask_bias]))
    images = generator(torch.full((1, 3, 32, 32), 0.5), torch.tensor([1])).images
    assert torch.allclose(images, torch.tensor(expected))


@torch.no_grad()
def test_channel_attention_matches_equations_1_to_3():
    block, features = AttentionBlock(32, "channel"), torch.randn(1, 32, 6, 6)
    body = block.body[:-1](features)[0].numpy()
    down, down_bias, up, up_bias = (parameter.numpy() for parameter in block.body[-1].parameters())
    pooled = body.mean((1, 2)), body.max((1, 2))
    z = 1 / (1 + np.exp(-sum(up @ np.maximum(down @ each + down_bias, 0) + up_bias for each in pooled)))
    np.testing.assert_allclose(block(features)[0], features[0].numpy() + z[:, None, None] * body, atol=1e-5)


def test_attention_loss_of_a_step_edge():
    mask = torch.zeros(1, 1, 256, 256)
    mask[..., :128] = 0.5
    expected = 0.01 * 256 * 0.5**2 + math.sqrt(256 * 128 * 0.5**2)
    assert compute_attention_loss(mask, 0.01).item() == pytest.approx(expected)
    assert compute_attention_loss(mask.mT, 0.01).item() == pytest.approx(expected)


class GroupAddingGenerator(nn.Module):
    def forward(self, images, groups):
        return GeneratorOutput(images + groups[:, None, None, None] / 10, torch.full_like(images[:, :1], 0.5))


class MeanTimesGroupDiscriminator(AcganDiscriminator):
    def score_batches(self, inputs):
        return [images.mean((1, 2, 3)) * groups for images, groups in inputs]


def test_losses_match_closed_form_values():
    gan = Acgan(TINY.acgan, 32, GROUPS)
    gan.generator, gan.discriminators = (
        GroupAddingGenerator(),
        nn.ModuleList(MeanTimesGroupDiscriminator(4, 2, 4) for _ in range(2)),
    )
    source, real = torch.zeros(2, 1, 3, 32, 32)
    source[..., 8:24, 8:24], real[..., 8:24, 8:24] = 0.4, 0.8  # Their means are 0.1 and 0.2.
    generator, discriminators = compute_phase_losses(
        gan, [source, torch.tensor([1]), real, torch.tensor([2])]
    )

    # The fake is the source plus 0.2: its mean is 0.3, and its centre's 0.6.
    expected = {
        "adversarial_global": (0.3 * 2 - 1) ** 2,
        "adversarial_local": (0.6 * 2 - 1) ** 2,
        "identity": 0.2 + 0.1,
        "attention": 0.5 * 256,  # The norm that this mask would have at the paper's size.
        "mask_mean": 0.5,
        "discriminator_global": (0.4 - 1) ** 2 + (0.6**2 + (0.2**2 + 0.2**2) / 2) / 2,
        "discriminator_local": (1.6 - 1) ** 2 + (1.2**2 + (0.8**2 + 0.8**2) / 2) / 2,
    }
    metrics = {name: value.item() for name, value in (generator.metrics | discriminators.metrics).items()}
    assert metrics == pytest.approx(expected, rel=1e-4)
    assert generator.loss.item() == pytest.approx(500 * (0.16 + 4 * 0.04) + 10 * 0.3 + 0.1 * 128, rel=1e-4)
    assert discriminators.loss.item() == pytest.approx(0.56 + 4 * 1.4, rel=1e-4)


def test_concatenated_batches_keep_separate_batch_statistics():
    discriminator = AcganDiscriminator(16, 4, 4)
    inputs = [(torch.randn(2, 3, 32, 32) * std, torch.tensor([0, std])) for std in (1, 3)]
    separate_scores = [discriminator(*case) for case in inputs]
    torch.testing.assert_close(
        list(discriminator.score_batches(inputs)), separate_scores, atol=1e-4, rtol=1e-4
    )


def compute_initial_losses(changes):
    torch.manual_seed(0)
    gan = Acgan(replace(TINY.acgan, **changes), 32, GROUPS)
    images, groups = torch.linspace(-1, 1, 6144).sin().view(2, 3, 32, 32), torch.tensor([0, 1])
    return [
        phase.loss.item() for phase in compute_phase_losses(gan, [images, groups, images.flip(0), groups + 1])
    ]


def test_each_ablation_changes_the_loss():
    assert len({compute_initial_losses(changes)[0] for changes in ABLATIONS.values()}) == len(ABLATIONS) == 14


@torch.no_grad()
def test_ablations_disable_mask_shortcut_and_age_conditioning():
    settings = replace(TINY.acgan, mask=False, shortcut=False, discriminator_age=False)
    gan, images = Acgan(settings, 32, GROUPS), torch.rand(2, 3, 32, 32)
    gan.generator.output.weight.zero_()
    assert not gan.generator(images, torch.tensor([0, 1])).images.any()
    young, old = (gan.discriminators[0](images, torch.tensor([group] * 2)) for group in (0, 3))
    assert young.equal(old)
