"""`faceage bench age`: the latency of one large photo, of a preview update, and of the generator alone."""

import copy
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ..generation.hair_model import HairModel
from ..generation.texture_model import TextureModel
from ..generation.trained_generator import EncodedBatch, TrainedGenerator
from ..generation.wrinkle_model import WrinkleModel
from ..imaging.crop_spec import HEAD_MARGIN, CropSpec, DatasetSpec
from ..imaging.procedural_faces import draw_face
from ..inference.batch import OutputOptions, age_files
from ..inference.model import Model
from ..inference.preview import PreviewSession
from ..models import get_gan_class
from ..models.optimized_layers import optimize_layers
from ..runtime.tensors import normalize_images
from ..settings import Settings
from ..training.face_dataset import select_face_crop
from .stock_mtcnn import load_stock_mtcnn


def benchmark_aging(model: str | None, photo: Path | None) -> dict[str, float]:
    """Return median times and speedups for `model` on `photo`.

    The defaults are an untrained generator, since weights do not affect speed, and a drawn 12 MP photo.
    """
    loaded = Model.load(model) if model else Model(build_untrained_generator())
    generator = loaded.generator
    age = generator.get_typical_age(-1)
    with tempfile.TemporaryDirectory() as temp_directory:
        path = photo or _write_large_photo(Path(temp_directory, "photo.jpg"))
        session = PreviewSession(path.name, loaded.open(path))
        total_seconds = measure_seconds(
            lambda: age_files(loaded, [path], OutputOptions([age]), Path(temp_directory, "out")), 7
        )
        with Image.open(path) as opened:
            decoded = opened.convert("RGB")
        stock_detector = load_stock_mtcnn(loaded.device)
        detection_seconds = measure_seconds(lambda: stock_detector.detect(decoded), 3)

    crop = np.zeros((1, generator.spec.crop.size, generator.spec.crop.size, 3), np.uint8)
    eager_network = copy.deepcopy(generator.assemble_network()).to(memory_format=torch.contiguous_format)
    image = normalize_images(torch.from_numpy(crop)).contiguous().to(loaded.device)
    target = generator.encode_ages(torch.tensor([float(age)], device=loaded.device))
    with torch.no_grad():
        eager_seconds = measure_seconds(lambda: eager_network(image, target).images.cpu(), 30)
    generator_seconds = measure_seconds(lambda: generator.age_crops(crop, age), 30)
    encoded = EncodedBatch(generator, crop)
    slider_ages = cycle((age, age - 1))
    metrics = {
        "megapixels": decoded.width * decoded.height / 1e6,
        "seconds_read_to_written": total_seconds,
        "stock_seconds_to_detect": detection_seconds,
        "speedup": detection_seconds / total_seconds,
        "seconds_per_slider_move": measure_seconds(
            lambda: session.render_preview("largest", next(slider_ages), None), 15
        ),
        "generator_seconds": generator_seconds,
        "eager_generator_seconds": eager_seconds,
        "generator_speedup": eager_seconds / generator_seconds,
        "generator_speedup_for_a_further_age": eager_seconds
        / measure_seconds(lambda: encoded.generate(age), 30),
    }
    return {name: round(value, 4) for name, value in metrics.items()}


def build_untrained_generator() -> TrainedGenerator:
    """Return a fast ACGAN of the default size with random weights, which changes faces visibly."""
    torch.manual_seed(0)
    settings = Settings()
    spec = DatasetSpec(CropSpec(settings.align.size, HEAD_MARGIN), settings.bucket.acgan)
    face_crop = select_face_crop(settings.acgan, spec)
    assert face_crop
    generator = get_gan_class(settings.acgan).build_generator(settings.acgan, face_crop.size, spec.groups)
    for parameter in generator.parameters():
        if parameter.ndim == 3:  # The edit bases, which training starts at zero.
            torch.nn.init.normal_(parameter, std=0.05)
    return TrainedGenerator(
        "acgan",
        settings.acgan,
        spec,
        optimize_layers(generator.eval(), "cpu"),
        (24, 35, 45, 65),
        {},
        face_crop=face_crop,
        texture=TextureModel(HairModel(pretrained=False), WrinkleModel()).eval(),
    )


def _write_large_photo(path: Path) -> Path:
    """Write a drawn face on a textured background, with sensor noise, to `path`, and return `path`."""
    rng = np.random.default_rng(0)
    photo = Image.fromarray(rng.integers(60, 200, (30, 40, 3), np.uint8)).resize((4000, 3000))
    photo.paste(draw_face(0, 30).resize((2000, 2000)), (1000, 500))
    noisy = np.asarray(photo) + rng.integers(-4, 5, (3000, 4000, 1), np.int16)
    Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(path, quality=92)
    return path


def measure_seconds(function: Callable[[], object], repeats: int) -> float:
    """Return the median wall time of `repeats` calls of `function`, after one warm-up call."""
    times = []
    for _ in range(repeats + 1):
        start_time = time.perf_counter()
        function()
        times.append(time.perf_counter() - start_time)
    return statistics.median(times[1:])
