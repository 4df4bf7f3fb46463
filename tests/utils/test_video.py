import io

import numpy as np
import pytest

from nerfstudio_protect.errors import UnreadableFileError
from nerfstudio_protect.utils import video
from nerfstudio_protect.utils.video import MAX_FRAME_COUNT, has_video_signature, read_video
from tests.utils.videos import write_video


def write_gray_ramp(path, frame_count, frame_rate=10, **options):
    """Write a video whose gray level rises linearly from 0 to 240."""
    levels = np.linspace(0, 240, frame_count, endpoint=False)
    write_video(path, (np.full((32, 48, 3), level, np.uint8) for level in levels), frame_rate, **options)


@pytest.mark.parametrize(
    ("name", "frame_count", "options"),
    [
        ("short.mp4", 20, {}),
        ("long.mp4", 1200, {"g": "50"}),
        ("clip.avi", 100, {"codec": "mpeg4"}),
        ("without-duration.mkv", 100, {"container_options": {"live": "1"}}),
    ],
)
def test_frames_are_sampled_from_the_whole_video(tmp_path, name, frame_count, options):
    write_gray_ramp(tmp_path / name, frame_count, **options)
    data = (tmp_path / name).read_bytes()
    assert has_video_signature(data[:16])
    sample = read_video(io.BytesIO(data))
    assert sample.duration == pytest.approx(frame_count / 10, abs=0.2)
    assert len(sample.frames) == min(frame_count, MAX_FRAME_COUNT)
    assert sample.timestamps[-1] > 0.94 * sample.duration
    expected_levels = 240 * np.array(sample.timestamps) / (frame_count / 10)
    np.testing.assert_allclose([frame.mean() for frame in sample.frames], expected_levels, atol=6)


def test_large_frames_are_downscaled(tmp_path):
    write_video(tmp_path / "wide.mp4", [np.zeros((64, 2560, 3), np.uint8)])
    assert read_video(tmp_path / "wide.mp4").frames[0].shape == (32, 1280, 3)


@pytest.mark.parametrize(
    ("name", "playlist"),
    [
        ("list.mp4", "ffconcat version 1.0\nfile other.mp4\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.mp4\n#EXT-X-ENDLIST\n"),
    ],
)
def test_playlist_does_not_open_other_files(tmp_path, monkeypatch, name, playlist):
    monkeypatch.chdir(tmp_path)
    write_gray_ramp("other.mp4", 10)
    (tmp_path / name).write_text(playlist)
    with pytest.raises(UnreadableFileError, match=f"cannot read {name} as a video"):
        read_video(name)


def test_path_is_not_interpreted_as_a_url(tmp_path):
    write_gray_ramp(tmp_path / "clip.mp4", 10)
    with pytest.raises(UnreadableFileError, match="No such file"):
        read_video(f"concat:{tmp_path}/clip.mp4")


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv"])
def test_corrupt_video_is_decoded_or_rejected_with_one_error_type(tmp_path, name):
    write_gray_ramp(tmp_path / name, 10)
    rng, rejected_count = np.random.default_rng(0), 0
    for _ in range(60):
        data = np.fromfile(tmp_path / name, np.uint8)
        data[rng.integers(len(data), size=12)] = rng.integers(256, size=12)
        try:
            assert read_video(io.BytesIO(data.tobytes())).frames
        except UnreadableFileError:
            rejected_count += 1
    assert rejected_count > 0


def test_timeout_is_an_error(tmp_path, monkeypatch):
    write_gray_ramp(tmp_path / "clip.mp4", 10)
    monkeypatch.setattr(video, "TIMEOUT_SECONDS", -1)
    with pytest.raises(UnreadableFileError, match="timeout"):
        read_video(tmp_path / "clip.mp4")
