import io
from fractions import Fraction
from itertools import accumulate, cycle, islice

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence

import faceage
from faceage.benchmarks.video import measure_flicker, write_shaky_video
from faceage.errors import FaceageError
from faceage.generation.synthetic_image import COMPOSITE_SOURCE_TYPE, COMPOSITE_XMP
from faceage.imaging.procedural_faces import draw_face
from faceage.inference import clip
from faceage.inference.batch import OutputOptions, age_files
from faceage.inference.temporal import THUMBNAIL_SIZE, MotionEstimator, ResidualPropagator
from faceage.inference.video_file import VideoFile
from tests.helpers import compute_mean_difference, draw_jpeg, encode_image, write_files

LOCATION = "+48.8577+002.2950/"


def draw_scene(*faces, size=(320, 200)):
    """Each of `faces` is (person, left, top, size)."""
    scene = Image.new("RGB", size, "steelblue")
    for person, left, top, face_size in faces:
        scene.paste(draw_face(person, 30).resize((face_size, face_size)), (left, top))
    return scene


def write_video(path, scenes, pixel_format="yuv420p", rotation=0, color_range=1):
    """Write `scenes` with a variable frame rate, an audio stream and a location."""
    is_webm = path.suffix == ".webm"
    with av.open(path, "w") as output:
        output.metadata["location"] = LOCATION
        options = {"crf": "10", "deadline": "realtime"} if is_webm else {"crf": "10"}
        video = output.add_stream("libvpx-vp9" if is_webm else "libx264", 25, options=options)
        video.set_display_rotation(rotation)
        context = video.codec_context
        context.width, context.height = scenes[0].rotate(-rotation, expand=True).size
        context.pix_fmt = pixel_format
        context.color_range = color_range
        context.colorspace = 1
        context.time_base = Fraction(1, 1000)
        audio = output.add_stream("libopus" if is_webm else "aac", 48000, layout="mono")
        audio.metadata["handler_name"] = LOCATION
        for scene, pts in zip(scenes, accumulate(cycle((40, 70)), initial=0), strict=False):
            frame = av.VideoFrame.from_image(scene.rotate(-rotation, expand=True))
            frame = frame.reformat(format=pixel_format, dst_colorspace=1, dst_color_range=color_range)
            frame.pts = pts
            frame.time_base = context.time_base
            output.mux(video.encode(frame))
        samples = np.sin(np.arange(24000, dtype=np.float32) / 20)[np.newaxis]
        tone = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
        tone.sample_rate = 48000
        tone.pts = 0
        output.mux([*audio.encode(tone), *audio.encode(None), *video.encode(None)])
    return path


def read_properties(path):
    with av.open(path) as container:
        frames = [
            (frame.time, frame.rotation, frame.color_range, frame.colorspace, frame.format.name, frame.width)
            for frame in container.decode(video=0)
        ]
    with av.open(path) as container:
        audio = [(packet.pts, bytes(packet)) for packet in container.demux(audio=0)]
    return frames, audio


def read_frames(path):
    return [frame.read_pixels() for frame in VideoFile(path, path.suffix[1:].upper()).iter_frames()]


def encode_animation(scenes, format="WEBP", **options):
    return encode_image(scenes[0], format, save_all=True, append_images=scenes[1:], lossless=True, **options)


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("a.mp4", (320, 200), {"rotation": -90}),
        ("a.mp4", (321, 201), {"pixel_format": "yuv444p", "color_range": 2, "rotation": 180}),
        ("a.mov", (320, 200), {"pixel_format": "yuv420p10le", "rotation": 90}),
        ("a.webm", (321, 201), {"color_range": 2}),
    ],
)
def test_video_keeps_timing_rotation_color_and_audio(model, tmp_path, name, size, options):
    scenes = [draw_scene(size=size), *(draw_scene((0, 100 + step, 20, 160), size=size) for step in range(4))]
    source = write_video(tmp_path / name, scenes, **options)
    output = tmp_path / f"aged{source.suffix}"
    model.age(source, to=80, source_age=20).save(output)

    assert read_properties(output) == read_properties(source)
    content = output.read_bytes()
    assert COMPOSITE_SOURCE_TYPE.encode() in content and (name == "a.webm" or COMPOSITE_XMP in content)
    assert LOCATION.encode() in source.read_bytes()
    assert LOCATION.encode() not in content and b"loci" not in content
    inputs, outputs = read_frames(source), read_frames(output)
    assert compute_mean_difference(inputs[1], scenes[1]) < 3
    assert compute_mean_difference(outputs[0], inputs[0]) < 0.5
    expected = model.age(inputs[-1], to=80, source_age=20)
    residuals = [
        np.asarray(Image.fromarray(np.asarray(image)).reduce(4), float)
        - Image.fromarray(inputs[-1]).reduce(4)
        for image in (outputs[-1], expected)
    ]
    assert np.corrcoef(residuals[0].ravel(), residuals[1].ravel())[0, 1] > 0.9
    assert residuals[0].std() == pytest.approx(residuals[1].std(), rel=0.15)


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG"])
def test_animation_keeps_every_frame_its_timing_and_its_transparency(model, tmp_path, format):
    scenes = [draw_scene(), *(draw_scene((0, 100 + 3 * step, 20, 160)) for step in range(3))]
    scenes = [scene.convert("RGBA") for scene in scenes]
    for scene in scenes:
        scene.paste((0, 0, 0, 0), (0, 0, 16, 16))
    content = encode_animation(scenes, format, duration=[50, 120, 80, 200], loop=3)
    output = tmp_path / ("aged.gif" if format == "GIF" else "aged.webp")
    model.age(content, to=80).save(output)

    aged = Image.open(output)
    inputs, outputs = (
        ImageSequence.all_frames(image, lambda frame: frame.convert("RGBA"))
        for image in (Image.open(io.BytesIO(content)), aged)
    )
    assert [frame.info["duration"] for frame in outputs] == [50, 120, 80, 200]
    assert aged.info["loop"] == 3 and COMPOSITE_XMP in output.read_bytes()
    assert all(frame.getpixel((5, 5))[3] == 0 for frame in outputs)
    for index, (before, after) in enumerate(zip(inputs, outputs, strict=True)):
        face, background = (140, 60, 220, 150), (0, 32, 80, 200)
        assert (compute_mean_difference(before.crop(face), after.crop(face)) > 1) == (index > 0)
        assert compute_mean_difference(before.crop(background), after.crop(background)) <= (format != "GIF")


def test_face_number_follows_one_person_through_a_swap_an_absence_and_a_cut(model):
    size = (420, 300)
    swap = [
        draw_scene((0, 20 + 12 * step, 0, 150), (1, 250 - 12 * step, 150, 150), size=size)
        for step in range(20)
    ]
    absent = [draw_scene((1, 22 + step, 150, 150), size=size) for step in range(2)]
    replaced = [draw_scene((2, 24 + step, 150, 150), size=size) for step in range(2)]
    returned = [draw_scene((2, 26 + step, 150, 150), (0, 200, 5, 140), size=size) for step in range(3)]
    video = model.open_media(encode_animation(swap + absent + replaced + returned), face=1)

    assert [sorted(track.landmarks) for track in video.tracks.values()] == [
        [*range(20), 24, 25, 26],
        list(range(22)),
        list(range(22, 27)),
    ]
    for index, frame in enumerate(video.iter_aged_frames(80)):
        is_changed = (np.asarray(frame.edited) != np.asarray(frame.original)).any(2)
        assert is_changed[:150].any() == (index not in range(20, 24)) and not is_changed[180:].any()


def test_flicker_is_at_most_half_that_of_aging_each_frame(model, tmp_path):
    camera_poses = write_shaky_video(tmp_path / "a.mp4", draw_face(0, 30), (320, 240), 24)
    flicker, per_frame_flicker = measure_flicker(
        model, model.open_media(tmp_path / "a.mp4"), camera_poses, 80
    )
    assert 0 < flicker <= per_frame_flicker / 2


def test_residual_follows_small_motion_and_a_blink_makes_a_key_frame():
    crop = np.asarray(draw_face(0, 30).resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE)))
    moved = np.roll(crop, 2, axis=0)
    blinked = moved.copy()
    blinked[50:58, 40:56] = 0
    estimator, propagator = MotionEstimator(key_frame_intervals=(1, 8)), ResidualPropagator()
    motions = [estimator.measure_motion(*item) for item in enumerate([crop, moved, blinked])]
    assert [motion.flow is None for motion in motions] == [True, False, True]

    propagator.propagate_residual(motions[0], crop.astype(np.float32))
    followed = propagator.propagate_residual(motions[1], None)
    assert compute_mean_difference(followed[8:], moved[8:]) < 0.4 * compute_mean_difference(
        crop[8:], moved[8:]
    )
    renewed = propagator.propagate_residual(motions[2], np.zeros(crop.shape, np.float32))
    assert renewed[50:58, 40:56].max() < 0.01


def test_key_frames_keep_their_least_and_greatest_interval():
    noise = np.random.default_rng(0).integers(0, 256, (7, 12, 12, 3), np.uint8).repeat(8, 1).repeat(8, 2)
    for crops, expected in ((noise, [0, 2, 4, 6]), (noise[[0] * 7], [0, 5])):
        estimator = MotionEstimator(key_frame_intervals=(2, 5))
        motions = [estimator.measure_motion(*item) for item in enumerate(crops)]
        assert [index for index, motion in enumerate(motions) if motion.flow is None] == expected


def test_batched_frames_match_single_frames_and_are_decoded_lazily(model, monkeypatch):
    scenes = [draw_scene((0, 100 + step, 20, 160)) for step in range(6)]
    video = model.open_media(encode_animation(scenes))
    expected = [frame.edited for frame in islice(video.iter_aged_frames(80), 4)]
    frames = video.file.iter_frames()
    monkeypatch.setattr(video.file, "iter_frames", lambda: frames)
    monkeypatch.setitem(clip.BATCH_SIZES, video.device, 4)
    actual = [frame.edited for frame in islice(video.iter_aged_frames(80), 4)]
    assert compute_mean_difference(actual, expected) < 0.1 and len(list(frames)) == 2


def test_target_under_18_is_refused_in_every_interface(models_directory, tmp_path, capsys):
    model = faceage.load(models_directory / "cyclegan")
    scenes = [draw_scene((0, 100 + step, 20, 160)) for step in range(2)]
    write_files(tmp_path, {"in/a.webp": encode_animation(scenes)})
    for source in (write_video(tmp_path / "in" / "a.mp4", scenes), tmp_path / "in" / "a.webp"):
        with pytest.raises(FaceageError, match="under 18"):
            model.age(source, to=7)
        with pytest.raises(FaceageError, match="under 18"):
            model.open_media(source).write(io.BytesIO(), 7)
    assert age_files(model, [tmp_path / "in"], OutputOptions([70, 7]), tmp_path / "out") == (0, 2)
    assert capsys.readouterr().err.count("under 18") == 2 and not list((tmp_path / "out").iterdir())


def test_batch_ages_videos_and_names_the_unusable_ones(model, tmp_path, capsys):
    write_files(tmp_path, {"in/photo.jpg": draw_jpeg(), "in/text.mov": "text"})
    content = write_video(tmp_path / "in" / "a.MP4", [draw_scene((0, 100, 20, 160))] * 2).read_bytes()
    (tmp_path / "in" / "truncated.mp4").write_bytes(content[: len(content) // 2])
    write_video(tmp_path / "in" / "blank.webm", [draw_scene()] * 2)
    assert age_files(model, [tmp_path / "in"], OutputOptions([60]), tmp_path / "out") == (2, 5)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a_60.MP4", "photo_60.jpg"]
    console_output = capsys.readouterr().err
    for expected in (
        "text.mov: unreadable",
        "truncated.mp4: unreadable",
        "blank.webm: no face",
        "2/2 frames",
    ):
        assert expected in console_output


def test_interrupted_run_leaves_no_file(model, tmp_path, monkeypatch):
    source = write_video(tmp_path / "a.mp4", [draw_scene()] + [draw_scene((0, 100, 20, 160))] * 2)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(ResidualPropagator, "propagate_residual", interrupt)
    with pytest.raises(KeyboardInterrupt):
        age_files(model, [source], OutputOptions([60]), tmp_path / "out")
    with pytest.raises(KeyboardInterrupt):
        model.age(source, to=60).save(tmp_path / "out" / "aged.mp4")
    assert not list((tmp_path / "out").iterdir())


def test_unknown_audio_codec_is_dropped_and_unknown_video_codec_is_rejected(model, tmp_path, capsys):
    content = write_video(tmp_path / "a.webm", [draw_scene((0, 100, 20, 160))] * 2).read_bytes()
    model.age(content.replace(b"A_OPUS", b"A_NONE"), to=60).save(tmp_path / "aged.webm")
    assert "Audio stream 1 is dropped" in capsys.readouterr().err
    assert len(read_frames(tmp_path / "aged.webm")) == 2
    with pytest.raises(FaceageError, match="no video stream in a known codec"):
        model.age(content.replace(b"V_VP9", b"V_XXX"), to=60)
