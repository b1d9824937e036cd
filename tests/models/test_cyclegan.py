from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from faceage.models.cyclegan import Cyclegan, CycleganGenerators
from faceage.models.image_pool import ImagePool
from faceage.settings import BucketSettings, PaperCycleganSettings
from tests.helpers import TINY, compute_phase_losses, count_parameters

GROUPS = BucketSettings().cyclegan


@pytest.mark.parametrize(("size", "blocks", "patches"), [(256, 9, 30), (128, 6, 14)])
@torch.no_grad()
def test_parameter_counts_and_shapes_match_cyclegan(size, blocks, patches):
    def count_layer(inputs, outputs, kernel):
        return inputs * outputs * kernel**2 + outputs

    down = count_layer(3, 64, 7) + count_layer(64, 128, 3) + count_layer(128, 256, 3)
    up = count_layer(256, 128, 3) + count_layer(128, 64, 3) + count_layer(64, 3, 7)
    gan = Cyclegan(PaperCycleganSettings(), size, GROUPS)
    assert [count_parameters(network) for network in gan.generator] == [
        down + blocks * 2 * count_layer(256, 256, 3) + up
    ] * 2
    discriminator_count = (
        count_layer(3, 64, 4)
        + count_layer(64, 128, 4)
        + count_layer(128, 256, 4)
        + count_layer(256, 512, 4)
        + count_layer(512, 1, 4)
    )
    assert [count_parameters(network) for network in gan.discriminators] == [discriminator_count] * 2
    image = torch.rand(1, 3, size, size)
    assert gan.generator(image, torch.tensor([0])).images.shape == image.shape
    assert gan.discriminators[0](image).shape == (1, 1, patches, patches)


class Affine(nn.Module):
    def __init__(self, scale, shift):
        super().__init__()
        self.scale, self.shift = scale, shift

    def forward(self, images):
        return images * self.scale + self.shift


def test_losses_match_closed_form_values():
    gan = Cyclegan(TINY.cyclegan, 32, GROUPS)
    gan.generator = CycleganGenerators([Affine(0.5, 0), Affine(1, 0.1)])
    gan.discriminators = nn.ModuleList([Affine(1, 0), Affine(2, 0)])
    senior, child = torch.full((1, 3, 32, 32), 0.8), torch.full((1, 3, 32, 32), 0.2)
    generator, discriminators = compute_phase_losses(
        gan, [senior, torch.tensor([1]), child, torch.tensor([0])]
    )

    # The fake child is 0.4 and comes back as 0.5. The fake senior is 0.3 and comes back as 0.15.
    expected = {
        "adversarial": (0.4 - 1) ** 2 + (0.6 - 1) ** 2,
        "cycle": 0.3 + 0.05,
        "identity": 0.1 + 0.1,
        "discriminator_child": ((0.2 - 1) ** 2 + 0.4**2) / 2,
        "discriminator_senior": ((1.6 - 1) ** 2 + 0.6**2) / 2,
    }
    metrics = {name: value.item() for name, value in (generator.metrics | discriminators.metrics).items()}
    assert metrics == pytest.approx(expected, rel=1e-4)
    assert generator.loss.item() == pytest.approx(0.52 + 10 * 0.35 + 5 * 0.2, rel=1e-4)
    assert discriminators.loss.item() == pytest.approx(0.4 + 0.36, rel=1e-4)


def test_each_image_uses_its_target_groups_generator():
    generators = CycleganGenerators([Affine(0, -1), Affine(0, 1)])
    assert generators(torch.zeros(3, 1, 1, 1), torch.tensor([1, 0, 1])).images.flatten().tolist() == [
        1,
        -1,
        1,
    ]


def test_learning_rate_decays_over_the_second_half():
    gan = Cyclegan(replace(TINY.cyclegan, steps="auto", epochs=10, batch_size=2), 32, GROUPS, 80)
    assert gan.step_count == 400
    rates = gan.compute_learning_rate(torch.tensor([0.0, 200, 300, 400]))
    assert rates.tolist() == pytest.approx([2e-4, 2e-4, 1e-4, 0])


def test_pool_fills_and_then_swaps_half_of_the_images():
    pool = ImagePool(50, (1,), seed=0)
    outputs = [pool(torch.tensor([[float(step)]]), torch.tensor(step)).item() for step in range(1000)]
    assert outputs[:50] == list(range(50))
    assert all(fake <= step for step, fake in enumerate(outputs))
    assert 420 < sum(fake < step for step, fake in enumerate(outputs)) < 530


@given(st.integers(0, 7), st.integers(1, 9), st.integers(0, 2**40))
def test_pool_returns_no_image_twice_in_a_batch_and_none_that_it_was_not_given(capacity, batch_size, seed):
    pool = ImagePool(capacity, (1,), seed)
    for step in range(12):
        fakes = 1.0 + step * batch_size + torch.arange(batch_size)[:, None]
        outputs = pool(fakes, torch.tensor(step)).flatten().tolist()
        assert len(set(outputs)) == batch_size and 1 <= min(outputs) <= max(outputs) <= fakes.max()
