"""Hair segmentation: a small convolutional head on the patch tokens of a frozen DINOv2."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..imaging.crop_spec import CropSpec
from ..models.fast.filters import resize_images
from .backbone import Backbone

BACKBONE = "vit_small_patch14_dinov2.lvd142m"
PATCH_SIZE = 14
TOKEN_CHANNELS = 384
TOKENS_PER_EYE_DISTANCE = 4
MAX_GRID_SIZE = 20  # Tokens on a side. The time grows faster than its square.
HEAD_WIDTH = 48


class HairParser(nn.Module):
    """Finds scalp hair, beards and eyebrows. `pretrained` loads the backbone's published weights."""

    token_mean: Tensor

    def __init__(self, pretrained: bool) -> None:
        super().__init__()
        options = {"img_size": 16 * PATCH_SIZE, "dynamic_img_size": True, "num_classes": 0}
        self.backbone = Backbone(BACKBONE, pretrained, **options).requires_grad_(False)
        self.head = nn.Sequential(
            nn.Conv2d(TOKEN_CHANNELS, HEAD_WIDTH, 1),
            nn.GELU(),
            nn.Conv2d(HEAD_WIDTH, HEAD_WIDTH, 3, padding=1, padding_mode="replicate"),
            nn.GELU(),
            nn.Conv2d(HEAD_WIDTH, 4, 1),
            nn.PixelShuffle(2),
            nn.Upsample(scale_factor=2, mode="bilinear"),
        )
        self.facial_probes = nn.Conv2d(TOKEN_CHANNELS, 3, 1)
        self.facial_probes.register_load_state_dict_pre_hook(_default_to_zeros)
        self.register_buffer("token_mean", self.backbone.mean.new_zeros(TOKEN_CHANNELS, 1, 1))

    def extract_tokens(self, images: Tensor, crop: CropSpec) -> Tensor:
        """Return the unit-length patch tokens of `images`, which are framed as `crop`, as an NCHW tensor."""
        grid_size = min(round(crop.size / crop.eye_distance * TOKENS_PER_EYE_DISTANCE), MAX_GRID_SIZE)
        inputs = self.backbone.standardize_images(resize_images(images, grid_size * PATCH_SIZE))
        tokens = self.backbone.network.forward_features(inputs)[:, 1:].float()
        return functional.normalize(tokens, dim=2).transpose(1, 2).unflatten(2, (grid_size, grid_size))

    def center_tokens(self, tokens: Tensor) -> Tensor:
        """Return `tokens` without the training tokens' mean, at unit length again."""
        return functional.normalize(tokens - self.token_mean, dim=1)

    def score_facial_parts(self, tokens: Tensor) -> Tensor:
        """Score the centered `tokens` as beard, mouth and eyebrow. A typical one scores 1, and skin 0."""
        return self.facial_probes(tokens).float()

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the hair logits of the centered `tokens`, with 4x4 values for each token."""
        return self.head(tokens * TOKEN_CHANNELS**0.5).float()


def _default_to_zeros(probes: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Give a stored model without facial probes ones that find nothing."""
    for name, parameter in probes.named_parameters():
        state_dict.setdefault(prefix + name, torch.zeros_like(parameter))
