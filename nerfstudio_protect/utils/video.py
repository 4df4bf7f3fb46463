"""Sampling of frames from untrusted video files, in bounded time and memory."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np

from nerfstudio_protect.errors import UnreadableFileError
from nerfstudio_protect.utils.images import MAX_IMAGE_PIXELS, RGBImage

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

MAX_FRAME_COUNT = 48
MAX_FRAME_SIDE = 1280
"""Larger frames are downscaled to this width or height."""
MAX_PIXELS_PER_SAMPLE = 60_000_000
"""Limit on the pixels decoded between a keyframe and one sampled frame."""
MAX_FRAMES_PER_SAMPLE = 1000
MIN_SEEK_SECONDS = 1.0
TIMEOUT_SECONDS = 30.0

_SIGNATURE = re.compile(
    rb"....(ftyp(?!avi[fs]|hei[cx]|mif1|M4[AB] )|moov|mdat|wide)|\x1a\x45\xdf\xa3|RIFF....AVI |GIF8[79]a", re.DOTALL
)
_FFMPEG_OPTIONS = {
    # Playlist formats and external data references would open other files or URLs.
    "format_whitelist": "avi,gif,matroska,mov",
    "protocol_whitelist": "none",
    "max_pixels": str(MAX_IMAGE_PIXELS),
    "threads": "4",
}


class VideoSample(NamedTuple):
    """Frames at evenly spaced times of a video."""

    frames: list[RGBImage]
    timestamps: list[float]
    """Time of each frame in seconds."""
    duration: float
    """Length of the video in seconds."""


def has_video_signature(header: bytes) -> bool:
    """Return whether `header`, the start of a file, identifies a container that `read_video` opens."""
    return _SIGNATURE.match(header) is not None


def read_video(source: str | Path | BinaryIO, name: str | None = None) -> VideoSample:
    """Decode at most `MAX_FRAME_COUNT` frames of an MP4, QuickTime, Matroska, WebM, AVI or GIF file.

    Args:
        source: A path or a seekable binary file object. It is never interpreted as a URL.
        name: Name of the file in error messages. Defaults to `source`.

    Returns:
        At least one frame.

    Raises:
        UnreadableFileError: The file is missing, corrupt or has no video frames, or decoding exceeds
            `TIMEOUT_SECONDS`.
    """
    import av

    try:
        with (
            open(source, "rb") if isinstance(source, str | Path) else nullcontext(source) as file,
            av.open(file, "r", options=_FFMPEG_OPTIONS) as container,
        ):
            return _sample_frames(container)
    except (av.FFmpegError, OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UnreadableFileError(f"cannot read {name or source} as a video: {cause}") from error


def _sample_frames(container: InputContainer) -> VideoSample:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    stream = next(iter(container.streams.video), None)
    if stream is None or stream.codec_context is None or not stream.time_base:
        raise ValueError("the container has no decodable video stream")
    stream.codec_context.thread_type = "AUTO"
    time_base, start_pts = float(stream.time_base), stream.start_time or 0
    # Recordings from a browser store no duration.
    duration_ticks = (
        stream.duration or (container.duration or 0) / 1e6 / time_base or _measure_duration(container, stream, deadline)
    )
    frames: dict[int, RGBImage] = {}
    current_pts, decoded_frames = start_pts - 1, _iter_frames(container, stream, deadline)
    for target_pts in np.linspace(start_pts, start_pts + duration_ticks, MAX_FRAME_COUNT, endpoint=False):
        if target_pts <= current_pts:
            continue
        if (target_pts - current_pts) * time_base > MIN_SEEK_SECONDS and frames:
            container.seek(int(target_pts), stream=stream)
            decoded_frames = _iter_frames(container, stream, deadline)
        if frame := _decode_until(decoded_frames, target_pts):
            current_pts = current_pts + 1 if frame.pts is None else frame.pts
            frames[current_pts] = _convert_frame(frame, float(stream.sample_aspect_ratio or 1))
    if not frames:
        raise ValueError("the video stream has no frames")
    return VideoSample(
        list(frames.values()), [(pts - start_pts) * time_base for pts in frames], duration_ticks * time_base
    )


def _measure_duration(container: InputContainer, stream: VideoStream, deadline: float) -> int:
    """Return the time between the first and last packet in units of `stream.time_base`, and rewind `container`."""
    start_pts = end_pts = stream.start_time or 0
    for packet in container.demux(stream):
        _check_deadline(deadline)
        end_pts = max(end_pts, packet.pts or 0)
    container.seek(start_pts, stream=stream)
    return end_pts - start_pts


def _iter_frames(container: InputContainer, stream: VideoStream, deadline: float) -> Iterator[VideoFrame]:
    for packet in container.demux(stream):
        _check_deadline(deadline)
        yield from packet.decode()


def _decode_until(decoded_frames: Iterator[VideoFrame], target_pts: float) -> VideoFrame | None:
    """Return the first frame at or after `target_pts`, or the last frame within the limits of one sample."""
    frame, pixel_count = None, 0
    for frame in islice(decoded_frames, MAX_FRAMES_PER_SAMPLE):
        pixel_count += frame.width * frame.height
        if frame.pts is None or frame.pts >= target_pts or pixel_count > MAX_PIXELS_PER_SAMPLE:
            break
    return frame


def _convert_frame(frame: VideoFrame, pixel_aspect_ratio: float) -> RGBImage:
    """Convert `frame` to RGB with square pixels, at most `MAX_FRAME_SIDE` pixels a side."""
    size = np.array([frame.width * pixel_aspect_ratio, frame.height])
    width, height = np.rint(size * min(1, MAX_FRAME_SIDE / size.max())).clip(min=1).astype(int).tolist()
    # Conversion through 16 bits avoids the rounding bias and chroma replication of FFmpeg's fast 8-bit path.
    pixels = frame.to_ndarray(width=width, height=height, format="rgb48le", interpolation="AREA")
    return (pixels // 256).astype(np.uint8)


def _check_deadline(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise TimeoutError(f"decoding exceeded the timeout of {TIMEOUT_SECONDS:g} seconds")
