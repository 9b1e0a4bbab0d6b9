import os
import socket

import av
import cv2
import numpy as np
import pytest

from psyolo.errors import UserError
from psyolo.inference import video_reader
from psyolo.inference.sources import iterate_frames
from tests.support.videos import encode_video, serve_http, serve_rtsp

TIMES = range(0, 120, 4)  # 30 frames


@pytest.fixture(autouse=True)
def direct_connections(monkeypatch):
    monkeypatch.delenv("http_proxy", raising=False)


def read_frames(source, intensity_range=None):
    return list(iterate_frames(source, intensity_range))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "flv", "ts", "h264", "nut"])
def test_container_is_read_completely_under_any_name(tmp_path, suffix):
    path = encode_video(tmp_path / f"a.{suffix}", TIMES).rename(tmp_path / "http:100%d.recording")
    frames = read_frames(path)
    assert [frame.frame_index for frame in frames] == list(range(30))
    assert frames[0].timestamp == 0 and np.diff([frame.timestamp for frame in frames]).min() > 0


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_variable_frame_rate_keeps_timestamps(tmp_path, suffix):
    times = [0, 2, 4, 6, 50, 54, 190, 192]
    frames = read_frames(encode_video(tmp_path / f"a.{suffix}", times))
    assert [100 * frame.timestamp for frame in frames] == pytest.approx(times)


def test_frames_hidden_by_edit_list_are_not_reported_as_lost(tmp_path):
    path = encode_video(tmp_path / "a.mp4", range(-60, 60, 4))
    assert len(read_frames(path)) == 15


def test_audio_longer_than_video_is_not_reported_as_truncation(tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        video = container.add_stream("ffv1", 25, width=16, height=16)
        audio = container.add_stream("pcm_s16le", 8000, layout="mono")
        samples = av.AudioFrame.from_ndarray(np.zeros((1, 24_000), np.int16), "s16", "mono")
        samples.sample_rate, samples.pts = 8000, 0
        container.mux([*video.encode(av.VideoFrame.solid(16, 16)), *video.encode(), *audio.encode(samples)])
    assert len(read_frames(tmp_path / "a.mkv")) == 1


def test_joined_recordings_keep_each_frame_size(tmp_path):
    sizes = [(64, 48), (128, 96)]
    segments = [encode_video(tmp_path / "a.ts", [0, 4, 8], size).read_bytes() for size in sizes]
    (tmp_path / "a.ts").write_bytes(b"".join(segments))
    frames = read_frames(tmp_path / "a.ts")
    assert [frame.image.shape[1::-1] for frame in frames] == [size for size in sizes for _ in range(3)]
    assert [frame.timestamp for frame in frames] == pytest.approx(np.arange(6) / 25)


def test_recording_that_starts_between_keyframes_is_valid(tmp_path):
    content = encode_video(tmp_path / "a.ts", TIMES).read_bytes()
    (tmp_path / "a.ts").write_bytes(content[len(content) // 188 // 6 * 188 :])
    assert len(read_frames(tmp_path / "a.ts")) == 20


@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_rotation_and_colors_match_opencv(tmp_path, rotation):
    path = encode_video(tmp_path / "a.mp4", [0], rotation=rotation)
    expected = cv2.VideoCapture(str(path)).read()[1][..., ::-1]
    assert np.abs(read_frames(path)[0].image.astype(int) - expected).mean() < 3


@pytest.mark.parametrize("pixel_format", ["gray16le", "gray12le"])
def test_high_bit_depth_gray_is_scaled_by_intensity_range(tmp_path, pixel_format):
    expected = np.arange(256).reshape(16, 16)
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 9, width=16, height=16, pix_fmt=pixel_format)
        frame = av.VideoFrame.from_ndarray((3000 + 2 * expected).astype(np.uint16), pixel_format)
        container.mux([*stream.encode(frame), *stream.encode()])
    [frame] = read_frames(tmp_path / "a.mkv", (3000, 3510))
    assert np.array_equal(frame.image, np.dstack([expected] * 3))
    with pytest.raises(UserError, match="more than 8 bits"):
        read_frames(tmp_path / "a.mkv")


@pytest.mark.parametrize(
    ("suffix", "options"), [("mp4", {"movflags": "faststart"}), ("mkv", {}), ("avi", {})]
)
def test_truncated_video_yields_frames_and_then_raises(tmp_path, suffix, options):
    path, frames = encode_video(tmp_path / f"a.{suffix}", range(0, 240, 4), container_options=options), []
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(UserError, match="corrupt or truncated"):
        frames.extend(iterate_frames(path, None))
    assert 15 < len(frames) < 35


@pytest.mark.parametrize("suffix", ["m3u8", "mp4"])
@pytest.mark.parametrize(
    "playlist",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{url}/a.ts\n#EXT-X-ENDLIST\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{directory}/a.ts\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile a.ts\n",
    ],
    ids=["hls-url", "hls-file", "concat"],
)
def test_local_playlist_opens_no_other_file_or_url(tmp_path, playlist, suffix, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encode_video(tmp_path / "a.ts", [0, 4])
    with serve_http(tmp_path) as (url, requested_paths):
        (path := tmp_path / f"list.{suffix}").write_text(playlist.format(url=url, directory=tmp_path))
        with pytest.raises(UserError, match="playlist is not followed"):
            next(iterate_frames(path, None))
    assert not requested_paths


def test_text_file_is_not_a_video(tmp_path):
    (tmp_path / "notes.txt").write_text("flight notes\n" * 500)
    with pytest.raises(UserError, match=r"notes\.txt"):
        read_frames(tmp_path / "notes.txt")


def test_http_stream_is_read_and_errors_omit_credentials(tmp_path):
    encode_video(tmp_path / "a.ts", TIMES)
    with serve_http(tmp_path) as (url, _):
        assert len(read_frames(f"{url}/a.ts")) == 30
        with pytest.raises(UserError, match=rf"^{url}/missing\.ts cannot be read.*404") as error:
            read_frames(url.replace("//", "//user:secret@") + "/missing.ts?token=secret")
    assert "secret" not in str(error.value)


def test_rtsp_stream_is_read(tmp_path):
    path = encode_video(tmp_path / "a.h264", TIMES, bf="0", threads="1")
    with serve_rtsp(path) as url:
        actual = [frame.image for frame in read_frames(url)]
    assert np.array_equal(actual, [frame.image for frame in read_frames(path)])


def test_unresponsive_server_times_out(monkeypatch):
    monkeypatch.setattr(video_reader, "STREAM_TIMEOUT_SECONDS", 0.2)
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        pytest.raises(UserError, match=r"no data for 0\.2 s"),
    ):
        read_frames(f"http://127.0.0.1:{server.getsockname()[1]}/a.ts")
