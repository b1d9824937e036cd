"""Checking, before the first stage, every pretrained network that a run will load.

A missing network is downloaded. torch is imported only for a network that has to be loaded to be checked.
"""

from collections.abc import Collection
from pathlib import Path

from ..age_groups import ADULT_AGE
from ..settings import IdentitySettings, Settings

STAGES_WITH_NETWORKS = ("measure", "shard", "judge", "train", "evaluate")


def check_pretrained_networks(
    settings: Settings, model: str, stages: Collection[str] = STAGES_WITH_NETWORKS
) -> None:
    """Raise `FaceageError` if a network that `stages` load, to train `model` with `settings`, is missing."""
    if "measure" in stages:
        _check_timm_network(settings.measure.backbone)
    if "measure" in stages or ("evaluate" in stages and settings.evaluate.verifier == "identity"):
        _check_identity_network(settings.identity)
    has_children = getattr(settings.bucket, model)[0][1] < ADULT_AGE
    if "shard" in stages and settings.heads.matting and has_children:
        from ..imaging.matting import MattingModel

        MattingModel(Path(settings.heads.matting))
    if "judge" in stages and settings.judge.pretrained:
        _check_timm_network(settings.judge.backbone)
    if "train" in stages:
        _check_generator_networks(settings, model, has_children)
    if "evaluate" in stages:
        _check_timm_network(settings.evaluate.inception)
    if "evaluate" in stages and settings.evaluate.judge:
        from ..evaluation.age_backends import CLOUD_APIS

        if settings.evaluate.judge not in CLOUD_APIS:  # Those are called, and so checked, before training.
            _check_stored_model(settings.evaluate.judge)


def _check_generator_networks(settings: Settings, model: str, has_children: bool) -> None:
    from ..imaging.crop_spec import HEAD_MARGIN

    gan_settings = getattr(settings, model)
    is_pretrained = getattr(gan_settings, "pretrained", False)
    may_show_hair = settings.align.margin == "auto" or settings.align.margin >= HEAD_MARGIN
    trains_hair = (
        is_pretrained and getattr(gan_settings, "hair", False) and may_show_hair and not has_children
    )
    if gan_settings.start_from:
        from ..generation.texture_model import HAIR_FILE
        from ..storage.model_uri import open_model_directory

        with open_model_directory(gan_settings.start_from) as directory:
            trains_hair = trains_hair and not (directory / HAIR_FILE).exists()
    elif is_pretrained:
        from ..models.fast.encoder import PRETRAINED

        _check_timm_network(PRETRAINED)
    if trains_hair:
        from ..vision.hair_parser import BACKBONE

        _check_timm_network(BACKBONE)


def _check_timm_network(name: str) -> None:
    if name == "none":
        return
    from huggingface_hub import try_to_load_from_cache

    if "/" in name or not isinstance(try_to_load_from_cache(f"timm/{name}", "model.safetensors"), str):
        from ..vision.backbone import Backbone

        Backbone(name, pretrained=True)


def _check_identity_network(settings: IdentitySettings) -> None:
    if settings.network == "none" or settings.network.startswith("timm/"):
        _check_timm_network(settings.network.removeprefix("timm/"))
    else:
        from ..vision.face_embedding import load_embedder

        load_embedder(settings, "cpu")
        load_embedder.cache_clear()  # A flow's process would hold it for the whole run.


def _check_stored_model(model: str) -> None:
    from ..storage.model_uri import download_model

    with download_model(model):
        pass
