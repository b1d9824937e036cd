"""Reading and writing MP4, MOV and WebM with PyAV.

Residuals are added to the decoded YUV planes, so pixels outside a face pass through no color conversion.
"""

import io
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import IO, Any

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from ..errors import RejectedImageError, RejectionReason
from ..generation.synthetic_image import COMPOSITE_SOURCE_TYPE, COMPOSITE_XMP
from ..imaging.decoding import ImageArray
from .compositing import Box

# The fastest preset, with the three coding tools that it lacks and that cost almost no time.
H264 = ("libx264", {"crf": "19", "preset": "ultrafast", "x264-params": "cabac=1:deblock=0,0:8x8dct=1"})
VP9 = ("libvpx-vp9", {"crf": "24", "b": "0", "deadline": "realtime", "cpu-used": "7", "row-mt": "1"})
ENCODERS = {"MP4": H264, "MOV": H264, "WEBM": VP9}
MP4_XMP_UUID = bytes.fromhex("be7acfcb97a942e89c71999491e3afac")
COLOR_PROPERTIES = ("color_range", "colorspace", "color_primaries", "color_trc")

# Values of FFmpeg's AVColorRange and AVColorSpace.
LIMITED_RANGE = 1
FULL_RANGE = 2
BT709 = 1
BT2020 = 9
RED_AND_BLUE_LUMA_WEIGHTS = {BT709: (0.2126, 0.0722), BT2020: (0.2627, 0.0593)}
BT601_WEIGHTS = (0.299, 0.114)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class VideoFrame:
    """A `decoded` frame in planar YUV. Its methods use the coordinates of the upright image."""

    decoded: av.VideoFrame
    quarter_turns: int  # Counterclockwise, from the stored frame to the upright one.
    rgb_converter: VideoReformatter

    def read_pixels(self) -> ImageArray:
        """Return the upright frame as an RGB array."""
        pixels = self.rgb_converter.reformat(self.decoded, format="rgb24").to_ndarray()
        return np.asarray(np.rot90(pixels, self.quarter_turns), np.uint8)

    def add_residual(self, box: Box, residual: np.ndarray) -> None:
        """Add a float32 RGB `residual`, in 8-bit levels, to the pixels in `box`."""
        frame = self.decoded
        frame.make_writable()  # The decoder still predicts later frames from this buffer.
        bit_depth = frame.format.components[0].bits
        channels = cv2.split(cv2.transform(residual, _build_yuv_matrix(frame) * 2 ** (bit_depth - 8)))
        for plane, channel in zip(frame.planes, channels, strict=True):
            stored = np.frombuffer(plane, np.uint8 if bit_depth == 8 else np.uint16)
            upright = np.rot90(stored.reshape(plane.height, -1)[:, : plane.width], self.quarter_turns)
            steps = round(frame.width / plane.width), round(frame.height / plane.height)
            x_step, y_step = steps[::-1] if self.quarter_turns % 2 else steps
            left, top, right, bottom = box
            region = upright[top // y_step : -(-bottom // y_step), left // x_step : -(-right // x_step)]
            subsampled = cv2.resize(channel, region.shape[::-1], interpolation=cv2.INTER_AREA)
            total = cv2.add(region, subsampled, dtype=cv2.CV_8U if bit_depth == 8 else cv2.CV_16U)
            region[:] = total if bit_depth == 8 else total.clip(max=2**bit_depth - 1)


class VideoFile:
    """The video at a path or in bytes, `source`. `format` is its container: MP4, MOV or WEBM."""

    def __init__(self, source: Path | bytes, format: str) -> None:
        self.source = source
        self.format = format
        self.codec, self.codec_options = ENCODERS[format]
        with self._open_container() as container:
            if not (container.streams.video and container.streams.video[0].codec_context):
                raise RejectedImageError(RejectionReason.UNREADABLE, "no video stream in a known codec")
            self.frame_count: int | None = container.streams.video[0].frames or None

    def iter_frames(self) -> Iterator[VideoFrame]:
        """Decode the frames in order, all at the size and in the pixel format of the output."""
        converter = VideoReformatter()
        rgb_converter = VideoReformatter()
        conversion: dict[str, Any] = {}
        with self._open_container() as container:
            stream = container.streams.video[0]
            stream.codec_context.thread_type = "AUTO"
            for frame in container.decode(stream):
                conversion = conversion or self._select_conversion(frame)
                quarter_turns = round(frame.rotation / 90) % 4
                yield VideoFrame(converter.reformat(frame, **conversion), quarter_turns, rgb_converter)

    def write(self, stream: IO[bytes], frames: Iterable[VideoFrame]) -> None:
        """Encode `frames` to `stream` with this file's timing and audio. No other metadata is copied."""
        frames = iter(frames)
        first_frame = next(frames)
        with self._open_container() as container, av.open(stream, "w", format=self.format.lower()) as output:
            output.metadata["comment"] = COMPOSITE_SOURCE_TYPE
            video = self._add_video_stream(output, container.streams.video[0], first_frame.decoded)
            audio = _add_audio_streams(output, container.streams.audio)
            packets = (packet for packet in container.demux(*audio) if packet.size) if audio else iter(())
            packet = next(packets, None)
            for frame in chain((frame.decoded for frame in chain([first_frame], frames)), [None]):
                # Interleave the audio by time, so that the muxer buffers little.
                while packet is not None and (frame is None or _get_time(packet) <= _get_time(frame)):
                    packet.stream = audio[packet.stream]
                    output.mux(packet)
                    packet = next(packets, None)
                if frame is not None:
                    frame.pict_type = 0  # Otherwise the encoder copies the input's frame types.
                output.mux(video.encode(frame))
        if self.format != "WEBM":
            box = b"uuid" + MP4_XMP_UUID + COMPOSITE_XMP
            stream.seek(0, io.SEEK_END)
            stream.write((4 + len(box)).to_bytes(4) + box)

    @contextmanager
    def _open_container(self) -> Iterator[Any]:
        """The demuxer is named, because FFmpeg would otherwise also open playlists and follow their URLs."""
        file = io.BytesIO(self.source) if isinstance(self.source, bytes) else self.source.open("rb")
        try:
            with file, av.open(file, "r", format="matroska" if self.format == "WEBM" else "mov") as container:
                yield container
        except av.FFmpegError as error:
            raise RejectedImageError(RejectionReason.UNREADABLE, str(error.strerror)) from error

    def _select_conversion(self, frame: av.VideoFrame) -> dict[str, Any]:
        """Return the `reformat` options for `frame`. They change nothing if the encoder accepts it."""
        supported = {format.name for format in av.Codec(self.codec, "w").video_formats or ()}
        name = frame.format.name
        if name not in supported or not name.startswith("yuv") or name.startswith("yuva"):
            name = "yuv420p"
        if self.codec == "libx264" and (frame.width % 2 or frame.height % 2):
            name = "yuv444p"  # H.264 cannot subsample an odd size.
        conversion = {"width": frame.width, "height": frame.height, "format": name}
        if frame.format.is_rgb:
            conversion |= {"dst_colorspace": BT709, "dst_color_range": LIMITED_RANGE}
        return conversion

    def _add_video_stream(self, output: Any, source: Any, frame: av.VideoFrame) -> Any:
        stream = output.add_stream(self.codec, source.guessed_rate or None, options=dict(self.codec_options))
        context = stream.codec_context
        context.width = frame.width
        context.height = frame.height
        context.pix_fmt = frame.format.name
        context.thread_type = "AUTO"
        context.time_base = stream.time_base = source.time_base
        if source.sample_aspect_ratio:
            context.sample_aspect_ratio = source.sample_aspect_ratio
        for name in COLOR_PROPERTIES:
            setattr(context, name, getattr(frame, name))
        display_matrix = frame.side_data.get("DISPLAYMATRIX")
        if display_matrix is not None:
            stream.set_display_matrix(np.frombuffer(display_matrix, np.int32).tolist())
        return stream


def _add_audio_streams(output: Any, sources: Iterable[Any]) -> dict:
    """Return a stream of `output` for each of the audio streams `sources` that it can hold."""
    streams = {}
    for source in sources:
        if not (
            source.codec_context and source.codec_context.codec.canonical_name in output.supported_codecs
        ):
            logger.warning(f"Audio stream {source.index} is dropped: the output cannot hold its codec.")
            continue
        stream = output.add_stream_from_template(source, opaque=True)
        stream.metadata.clear()
        if source.language:
            stream.metadata["language"] = source.language
        streams[source] = stream
    return streams


def _get_time(item: Any) -> Fraction:
    """Return the presentation time of a packet or a frame, in seconds."""
    return (item.pts or 0) * item.time_base


def _build_yuv_matrix(frame: av.VideoFrame) -> np.ndarray:
    """Return the matrix from a difference in RGB to one in the 8-bit Y, U and V of `frame`."""
    red, blue = RED_AND_BLUE_LUMA_WEIGHTS.get(frame.colorspace, BT601_WEIGHTS)
    luma = np.array([red, 1 - red - blue, blue])
    matrix = np.stack([luma, ((0, 0, 1) - luma) / (2 - 2 * blue), ((1, 0, 0) - luma) / (2 - 2 * red)])
    return matrix if frame.color_range == FULL_RANGE else matrix * np.array([[219], [224], [224]]) / 255
