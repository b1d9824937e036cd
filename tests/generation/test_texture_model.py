"""The texture model, trained on drawn faces with the real backbone, through each of its interfaces."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from faceage.data.crop_dataset import CropDataset
from faceage.generation import face_structure, texture_model
from faceage.generation.texture_model import HAIR_FILE, WRINKLE_FILE, TextureModel
from faceage.generation.trained_generator import EncodedBatch, TrainedGenerator
from faceage.imaging.crop_spec import FACE_MARGIN, HEAD_MARGIN, CropSpec, Mipmap
from faceage.imaging.procedural_faces import draw_face
from faceage.inference.export import write_onnx
from faceage.inference.model import Model
from faceage.runtime.tensors import normalize_images
from faceage.settings import ComputeSettings
from faceage.training import train_gan, train_hair_model, train_hair_parser, train_wrinkle_model
from tests.helpers import FAST, encode_image

pytestmark = [pytest.mark.download, pytest.mark.xdist_group("hair")]

PORTRAIT = draw_face(person=104, age=24)


@pytest.fixture(scope="module")
def generator(demo_dataset, estimator_directory, tmp_path_factory):
    """A stored and reloaded model whose face generator is the identity."""
    root = tmp_path_factory.mktemp("hair")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(train_hair_model, "SAMPLE_SIZE", 40)
        monkeypatch.setattr(train_hair_parser, "STEP_COUNT", 150)
        monkeypatch.setattr(train_gan, "Validator", lambda generator, *_: generator.save(root / "model"))
        train_gan.train_on_worker(
            "acgan",
            replace(FAST["acgan"], pretrained=True, steps=1),
            ComputeSettings(),
            shard_directory=demo_dataset / "acgan",
            estimator_directory=estimator_directory,
            work_directory=root,
            device=torch.device("cpu"),
        )
    assert (root / HAIR_FILE).exists() and not (root / WRINKLE_FILE).exists()  # The crops are too small.
    return TrainedGenerator.load(root / "model", precision="float32")


@pytest.fixture(scope="module")
def wrinkled_generator(generator, demo_dataset, tmp_path_factory):
    """`generator` with a stored and reloaded wrinkle model, whose map is horizontal stripes."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        limits = {"MIN_EYE_DISTANCE": 0, "EXAMPLE_COUNT": 4, "OLD_FACE_COUNT": 16, "YOUNG_FACE_COUNT": 8}
        for name, value in limits.items():
            monkeypatch.setattr(train_wrinkle_model, name, value)
        dataset = CropDataset(demo_dataset / "acgan" / "train")
        model = train_wrinkle_model.train_wrinkle_model(dataset, generator.texture.hair)
    assert 0 < model.wrinkles.abs().max() < 1
    model.wrinkles[:] = 0.15 * torch.sin(torch.arange(256.0) / 3)[:, None]
    directory = tmp_path_factory.mktemp("wrinkles")
    replace(generator, texture=TextureModel(generator.texture.hair, model)).save(directory)
    return TrainedGenerator.load(directory, precision="float32")


@pytest.fixture(scope="module")
def young_faces(demo_dataset):
    dataset = CropDataset(demo_dataset / "acgan" / "test")
    return dataset.load_images(np.flatnonzero(dataset.labels["group"].to_numpy() == 0)[:4])


def compute_change(before, after):
    return (np.asarray(after, float) - np.asarray(before, float)).mean(-1)


def find_drawn_hair(portrait):
    """Return the pixels that have the color of the top of the head."""
    pixels = np.asarray(portrait, float)
    return np.abs(pixels - pixels[48, 125]).max(2) < 12


def test_hair_lightens_with_age_and_the_face_and_background_stay(generator, young_faces):
    assert generator.face_crop == CropSpec(48, FACE_MARGIN)
    x, y = generator.spec.crop.face_coordinates
    batch = EncodedBatch(generator, young_faces)
    changes = [compute_change(young_faces, batch.generate(age, source_age=25)[0]) for age in (26, 55, 80)]
    crown_changes = [change[:, (abs(x) < 0.5) & (abs(y + 1.4) < 0.15)].mean() for change in changes]
    assert abs(crown_changes[0]) < 1 < crown_changes[1] < crown_changes[2] and crown_changes[2] > 30
    assert np.abs(changes[2])[:, (abs(x) < 0.6) & (abs(y - 0.4) < 0.2)].mean() < 1
    assert np.abs(changes[2])[:, abs(x) > 1.7].mean() < 2


def test_hair_model_is_finite_with_a_margin_whose_tokens_miss_a_narrow_region(demo_dataset, monkeypatch):
    monkeypatch.setattr(train_hair_model, "SAMPLE_SIZE", 4)
    monkeypatch.setattr(train_hair_parser, "STEP_COUNT", 2)
    dataset = CropDataset(demo_dataset / "acgan" / "train")
    dataset.spec = replace(dataset.spec, crop=CropSpec(48, 0.4))
    model = train_hair_model.train_hair_model(dataset, 0, torch.device("cpu"))
    assert all(weights.isfinite().all() for weights in model.state_dict().values())


def test_gray_hair_darkens_when_made_young(generator, young_faces):
    gray = EncodedBatch(generator, young_faces).generate(80, source_age=25)[0]
    restored = EncodedBatch(generator, gray).generate(25, source_age=80)[0]
    is_hair = compute_change(young_faces, gray) > 30
    assert compute_change(gray, restored)[is_hair].mean() < -20


def test_photo_changes_only_the_hair_of_the_selected_person(generator):
    photo = Image.new("RGB", (390, 250))
    photo.paste(PORTRAIT, (0, 0))
    photo.paste(PORTRAIT.crop((55, 0, 250, 250)), (195, 0))
    aged = Model(generator).age(encode_image(photo, "PNG"), 80, face=1, source_age=24)
    change = compute_change(photo, aged)
    is_hair = find_drawn_hair(PORTRAIT)[:100]
    assert change[:100, :195][is_hair[:, :195]].mean() > 30
    assert np.abs(change[:, 215:]).max() <= 1


def test_crop_and_video_have_gray_hair_too(generator):
    model, without_hair = Model(generator), Model(generator.remove_texture_model())
    photo = encode_image(PORTRAIT, "PNG")
    crops = [item.age(photo, 80, crop=True, source_age=24) for item in (without_hair, model)]
    assert compute_change(*crops).max() > 40

    frames = [PORTRAIT, PORTRAIT.rotate(0, translate=(1, 0))]
    clip = model.open_media(encode_image(frames[0], "PNG", save_all=True, append_images=frames[1:]))
    aged_frames = clip.select_faces("largest", 24).iter_aged_frames(80)
    for frame, aged in zip(frames, aged_frames, strict=True):
        change = compute_change(frame, aged.edited.convert("RGB"))
        assert change[:100][find_drawn_hair(frame)[:100]].mean() > 30


def test_photo_and_video_get_wrinkles_on_the_skin_alone_and_only_when_older(generator, wrinkled_generator):
    photo = encode_image(PORTRAIT, "PNG")
    video = encode_image(PORTRAIT, "PNG", save_all=True, append_images=[PORTRAIT.rotate(0, translate=(1, 0))])
    models = Model(generator), Model(wrinkled_generator)
    photos = [model.age(photo, 80, source_age=24) for model in models]
    clips = [model.open_media(video).select_faces("largest", 24) for model in models]
    frames = [next(clip.iter_aged_frames(80)).edited.convert("RGB") for clip in clips]
    for change in np.abs([compute_change(*photos), compute_change(*frames)]):
        assert change[125:145, 100:150].mean() > 2
        assert change[:, :50].max() <= 1 and change[:, 200:].max() <= 1 and change[:55].max() <= 1
    assert not compute_change(*(model.age(photo, 40, source_age=70) for model in models)).any()


def test_photo_video_crop_and_network_sag_alike(wrinkled_generator, monkeypatch):
    generator = replace(
        wrinkled_generator, spec=replace(wrinkled_generator.spec, crop=CropSpec(160, HEAD_MARGIN))
    )
    model, photo = Model(generator), encode_image(PORTRAIT, "PNG")
    video = encode_image(PORTRAIT, "PNG", save_all=True, append_images=[PORTRAIT.rotate(0, translate=(1, 0))])
    landmarks = model.open(photo).faces[0].landmarks

    def extract_head(image):
        return generator.spec.crop.extract_face(Mipmap(np.asarray(image.convert("RGB"))), landmarks)

    def render_heads(displacement):
        monkeypatch.setattr(face_structure, "SAGGING_REGIONS", {"face": ((0, 0.7, 1, 1), (0, displacement))})
        return [
            EncodedBatch(generator, extract_head(PORTRAIT)[None]).generate(80, source_age=24)[0][0],
            extract_head(model.age(photo, 80, source_age=24)),
            extract_head(
                next(model.open_media(video).select_faces("largest", 24).iter_aged_frames(80)).edited
            ),
            model.age(photo, 80, crop=True, source_age=24).resize((160, 160)),
        ]

    expected, *changes = map(compute_change, render_heads(0), render_heads(0.1), strict=True)
    assert np.abs(expected).max() > 30
    for change in changes:
        assert np.corrcoef(change.ravel(), expected.ravel())[0, 1] > 0.85
        assert change.std() == pytest.approx(expected.std(), rel=0.2)


def test_teeth_are_dulled_only_at_an_old_target(generator, wrinkled_generator, young_faces, monkeypatch):
    monkeypatch.setattr(face_structure, "SAGGING_REGIONS", {"none": ((0, 0, 1, 1), (0, 0))})
    x, y = generator.spec.crop.face_coordinates
    is_tooth = (abs(x) < 0.2) & (abs(y - 1.03) < 0.06)
    faces = young_faces[:2].copy()
    faces[:, is_tooth] = 255
    batches = [EncodedBatch(item, faces) for item in (generator, wrinkled_generator)]
    at_40, at_80 = (
        compute_change(*(batch.generate(age, source_age=25)[0] for batch in batches))[:, is_tooth].mean()
        for age in (40, 80)
    )
    assert abs(at_40) < 1 and at_80 < -20


def test_face_generator_follows_the_contrast_and_leaves_a_share_to_the_wrinkles_in_crops_and_photos(
    wrinkled_generator, young_faces, monkeypatch
):
    network, strengths = wrinkled_generator.network, []
    decode = network.decode
    monkeypatch.setattr(
        network, "decode", lambda *inputs: strengths.append(float(inputs[3])) or decode(*inputs)
    )
    monkeypatch.setattr(texture_model, "compute_contrast_gains", lambda *_: 0.5)
    for age in (40, 80):
        EncodedBatch(wrinkled_generator, young_faces[:1]).generate(age, source_age=24)
        Model(wrinkled_generator).age(encode_image(PORTRAIT, "PNG"), age, source_age=24)
    assert strengths == pytest.approx([0.5, 0.5, 0.3, 0.3])


def test_video_reduces_a_small_gap_from_its_estimated_age_as_a_photo_does(generator):
    video = encode_image(PORTRAIT, "PNG", save_all=True, append_images=[PORTRAIT.rotate(0, translate=(1, 0))])
    clip = Model(generator).open_media(video)
    estimated = replace(clip, faces=[replace(clip.faces[0], track_age=56)])
    estimated_change, stated_change = (
        np.abs(compute_change(PORTRAIT, next(item.iter_aged_frames(60)).edited.convert("RGB"))).mean()
        for item in (estimated, estimated.select_faces("largest", 56))
    )
    assert 0 < estimated_change < 0.3 * stated_change


def test_crop_that_is_wider_than_the_hair_crop_shows_the_photo(generator):
    wide = replace(generator, spec=replace(generator.spec, crop=CropSpec(48, 1.0)))
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (600, 600, 3), np.uint8))
    noise.paste(PORTRAIT, (175, 220))
    with_hair, expected = (
        Model(item).age(encode_image(noise, "PNG"), 24, crop=True, source_age=24)
        for item in (wide, wide.remove_texture_model())
    )
    assert np.abs(compute_change(with_hair, expected)).mean() < 0.1


def test_onnx_graph_includes_the_hair_and_the_wrinkles(wrinkled_generator, young_faces, tmp_path):
    generator = wrinkled_generator
    generator.save(tmp_path)
    write_onnx(TrainedGenerator.load(tmp_path, optimize=False), tmp_path / "graph.onnx")
    images, ages = normalize_images(torch.from_numpy(young_faces[:3])), torch.full((3,), 80.0)
    session = onnxruntime.InferenceSession(tmp_path / "graph.onnx")
    (aged,) = session.run(None, {"images": images.numpy(), "ages": ages.numpy()})
    with torch.no_grad():
        expected = generator.assemble_network()(images, ages).images.numpy()
    assert np.abs(aged - expected).mean() < 0.01 * np.abs(expected - images.numpy()).mean()
