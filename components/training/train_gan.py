"""The `train` stage: train a GAN on its shards."""

import logging
import shutil
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import torch

from ..data.bucket import compute_group_mean_ages
from ..data.crop_dataset import CropDataset, read_dataset_spec
from ..generation.texture_model import TEXTURE_FILES, TextureModel
from ..generation.trained_generator import TrainedGenerator
from ..imaging.crop_spec import HEAD_MARGIN
from ..imaging.matting import MattingModel
from ..models import resolve_algorithm
from ..models.base import Gan
from ..runtime.distributed import get_rank
from ..runtime.tensors import normalize_images
from ..settings import ComputeSettings, FastGanSettings, GanSettings
from ..settings.custom_recipe import trust_settings
from ..storage.files import write_json
from ..storage.model_uri import open_model_directory
from ..vision.age_estimator import AgeEstimator
from ..vision.backbone import Backbone
from .accelerated_step import create_train_step
from .face_dataset import FaceDataset, TrainingDataset, select_face_crop
from .loop import train_model
from .ray_launcher import WorkerJob, run_on_workers
from .samplers import MatchedPairSampler, RandomPairSampler
from .train_hair_model import train_hair_model
from .train_wrinkle_model import train_wrinkle_model
from .validation import Validator, select_snapshot

INITIALIZATION_PIXELS = 2**21  # The size of the sample for `Gan.initialize_from_data`.
START_MODEL_DIRECTORY = ".start"  # A copy of the `start_from` model, which every worker can read.

logger = logging.getLogger(__name__)


def train_gan(
    model_name: str,
    settings: GanSettings,
    compute: ComputeSettings,
    *,
    shard_directory: Path,
    estimator_directory: Path,
    work_directory: Path,
    output_directory: Path,
) -> None:
    """Train on Ray, resuming from `work_directory`, and write the selected snapshot to `output_directory`."""
    if settings.start_from:
        with open_model_directory(settings.start_from) as directory:
            destination = work_directory / START_MODEL_DIRECTORY
            shutil.copytree(directory, destination, copy_function=shutil.copyfile, dirs_exist_ok=True)
    job = WorkerJob(
        partial(train_on_worker, model_name, settings, compute),
        input_directories={"shard_directory": shard_directory, "estimator_directory": estimator_directory},
        work_directory=work_directory,
    )
    run_on_workers(job, compute, settings.batch_size, read_dataset_spec(shard_directory / "train").crop.size)
    ignore = shutil.ignore_patterns("checkpoints", "snapshots", *TEXTURE_FILES, ".*")
    shutil.copytree(work_directory, output_directory, ignore=ignore, dirs_exist_ok=True)
    step = select_snapshot(work_directory, settings.keep, output_directory / "model")
    for name in TEXTURE_FILES:
        if (work_directory / name).exists():
            shutil.copyfile(work_directory / name, output_directory / "model" / name)
    write_json(output_directory / "metrics.json", {"kept_step": step})
    logger.info(f"{model_name}: kept the generator of step {step:,}")


def train_on_worker(
    model_name: str,
    settings: GanSettings,
    compute: ComputeSettings,
    *,
    shard_directory: Path,
    estimator_directory: Path,
    work_directory: Path,
    device: torch.device,
) -> Gan:
    """Run this worker's part of the training on `device`, and return the trained model."""
    heads = CropDataset(shard_directory / "train")
    face_crop = select_face_crop(settings, heads.spec)
    dataset: TrainingDataset = FaceDataset(heads, face_crop) if face_crop else heads
    gan = _create_gan(settings, dataset, work_directory / START_MODEL_DIRECTORY)
    validator = None
    if get_rank() == 0:
        generator = TrainedGenerator(
            model_name,
            settings,
            heads.spec,
            gan.generator,
            mean_ages=compute_group_mean_ages(heads.labels),
            trained_on=dict(Counter(heads.labels["source"].to_pylist())),
            matting=MattingModel.load_if_present(shard_directory),
            sources=heads.describe_sources(),
            precision=compute.precision,
            face_crop=face_crop,
            texture=_prepare_texture_model(settings, heads, work_directory, device) if face_crop else None,
        )
        estimator = AgeEstimator.load(estimator_directory / "model", device, compute.precision)
        validator = Validator(
            generator, estimator, CropDataset(shard_directory / "validation"), work_directory
        )
    sampler = (
        MatchedPairSampler(dataset, settings.batch_size, settings.seed)
        if gan.generator.is_age_continuous
        else RandomPairSampler(dataset, gan.source_groups, settings.batch_size, settings.seed)
    )
    train_step = create_train_step(gan, device, compute.precision)
    train_model(model_name, train_step, sampler, work_directory, compute.checkpoint_seconds, validator)
    return gan


def _prepare_texture_model(
    settings: GanSettings, heads: CropDataset, work_directory: Path, device: torch.device
) -> TextureModel | None:
    """Return the model of an interrupted run or of `start_from`, or else train one if `heads` allow."""
    if not (isinstance(settings, FastGanSettings) and settings.hair):
        return None
    model = TextureModel.load_if_present(work_directory, device) or TextureModel.load_if_present(
        work_directory / START_MODEL_DIRECTORY, device
    )
    if not model and settings.pretrained and heads.spec.crop.margin >= HEAD_MARGIN:
        hair = train_hair_model(heads, settings.seed, device)
        model = TextureModel(hair, train_wrinkle_model(heads, hair) if settings.wrinkles else None)
    if model:
        model = model if settings.wrinkles else TextureModel(model.hair, None)
        model.save(work_directory)
    return model


def _create_gan(settings: GanSettings, dataset: TrainingDataset, start_directory: Path) -> Gan:
    trust_settings(settings)
    gan_class, gan_settings = resolve_algorithm(settings)
    torch.manual_seed(settings.seed)
    image_size = dataset.spec.crop.size
    faces_per_epoch = int(np.bincount(dataset.labels["group"]).max())
    gan = gan_class(gan_settings, image_size, dataset.spec.groups, faces_per_epoch)
    if start_directory.exists():
        gan.initialize_from_generator(TrainedGenerator.load(start_directory).network)
    else:
        sample = dataset.load_images(
            range(min(len(dataset.labels), INITIALIZATION_PIXELS // image_size**2 + 1))
        )
        images = normalize_images(torch.from_numpy(sample))
        gan.initialize_from_data(images, lambda name: Backbone(name, pretrained=True).network)
    return gan
