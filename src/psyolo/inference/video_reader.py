"""Video decoding with PyAV, from files and network streams."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.stream import DataStream
from av.video.reformatter import VideoReformatter

from psyolo.data.image_io import MAX_PIXELS, IntensityRange, check_image_size, convert_to_uint8
from psyolo.errors import UserError
from psyolo.inference.frame import DEFAULT_FPS, MAX_FPS, Frame
from psyolo.utils.text import format_count

log = logging.getLogger(__name__)

STREAM_TIMEOUT_SECONDS = 15
# A file is passed as a file object and no protocol is allowed, so a playlist can open no other file or URL.
_FILE_OPTIONS = {"protocol_whitelist": "none"}
_STREAM_OPTIONS = {
    "protocol_whitelist": "http,https,httpproxy,tcp,tls,rtp,udp,crypto",
    "rtsp_flags": "prefer_tcp",
}
_DURATION_TOLERANCE_SECONDS = 0.5


def read_video(source: Path | str, intensity_range: IntensityRange | None) -> Iterator[Frame]:
    """Yield all decodable frames of a file or URL, then raise a UserError if a file has lost any.

    Each frame is upright and has its own size. `intensity_range` scales gray video of more than 8 bits.
    """
    path, name = (source, str(source)) if isinstance(source, Path) else (None, _redact_url(source))
    frame_count, frame_index, timestamp, start_time = 0, -1, -1.0, None
    with ExitStack() as stack:
        try:
            if path:
                file = stack.enter_context(path.open("rb"))
                container = av.open(file, "r", container_options=_FILE_OPTIONS)
            else:
                container = av.open(source, "r", options=_STREAM_OPTIONS, timeout=STREAM_TIMEOUT_SECONDS)
            decoder, reformatter = _Decoder(stack.enter_context(container), name), VideoReformatter()
            for frame in decoder.decode_frames():
                image = convert_to_uint8(_convert_to_array(frame, reformatter), intensity_range, name)
                if start_time is None:
                    start_time, timestamp = frame.time or 0.0, 0.0
                elif frame.time is not None and frame.time - start_time > timestamp:
                    timestamp = frame.time - start_time
                else:  # a raw stream has no timestamps, and joined recordings restart theirs
                    timestamp += 1 / decoder.fps
                frame_count, frame_index = frame_count + 1, frame_index + 1
                if decoder.is_corrupt:  # frames were skipped, so derive the index from the timestamp
                    frame_index = max(frame_index, round(timestamp * decoder.fps))
                yield Frame(image, path, frame_index, timestamp, decoder.fps)
        except (av.FFmpegError, OSError) as error:
            is_timeout = isinstance(error, av.ExitError)
            cause = f"no data for {STREAM_TIMEOUT_SECONDS} s" if is_timeout else error.strerror
            if frame_count:
                raise UserError(
                    f"{name} failed after {format_count(frame_count, 'frame')}: {cause}."
                ) from None
            hint = " A playlist is not followed; pass its videos or its URL." if path else ""
            raise UserError(f"{name} cannot be read as a video ({cause}).{hint}") from None
    if frame_count == 0:
        raise UserError(f"{name} has no decodable frame.")
    if decoder.is_corrupt or decoder.is_truncated:
        if path:
            raise UserError(f"{name} is corrupt or truncated: read {format_count(frame_count, 'frame')}.")
        log.warning(f"{name} lost data in transmission.")


class _Decoder:
    """Decodes the main video stream of `container` past errors, and records the evidence of lost frames."""

    def __init__(self, container: InputContainer, name: str) -> None:
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or container.format.name == "tty":  # tty renders text
            raise UserError(f"{name} contains no video.")
        if stream.cctx is None:
            raise UserError(f"{name} has a video codec that FFmpeg cannot decode.")
        check_image_size(stream.cctx.width, stream.cctx.height, name)
        stream.cctx.options = {"max_pixels": str(MAX_PIXELS)}  # for frames that change size
        stream.cctx.thread_type = "AUTO"
        rate = float(stream.guessed_rate or 0)
        self.container, self.stream, self.fps = container, stream, rate if 0 < rate < MAX_FPS else DEFAULT_FPS
        self.is_corrupt = self.is_truncated = False

    def decode_frames(self) -> Iterator[av.VideoFrame]:
        """Yield the frames in presentation order. The declared frame count is only an estimate."""
        end_time, has_keyframe = 0.0, False
        for packet in self.container.demux():
            is_data = isinstance(packet.stream, DataStream)  # one timecode packet can span the whole file
            if packet.pts is not None and packet.time_base and not is_data:
                end_time = max(end_time, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream is not self.stream:
                continue
            has_keyframe |= packet.is_keyframe
            if packet.size:
                self.is_truncated = packet.is_corrupt  # the last packet is incomplete
            try:
                frames = self.stream.decode(packet)
            except av.FFmpegError:
                self.is_corrupt |= has_keyframe  # a valid recording of a feed can start between keyframes
                continue
            self.is_corrupt |= any(frame.is_corrupt for frame in frames)
            yield from frames
        if end_time and self.container.duration_estimation_method == "stream":  # declared in the header
            tolerance = max(_DURATION_TOLERANCE_SECONDS, 2 / self.fps)
            self.is_truncated |= end_time + tolerance < (self.container.duration or 0) / av.time_base


def _convert_to_array(frame: av.VideoFrame, reformatter: VideoReformatter) -> np.ndarray:
    """Return the upright pixels [height, width, 1 or 3]: raw values for gray above 8 bits, else RGB uint8."""
    if frame.format.name.startswith("gray") and frame.format.components[0].bits > 8:
        image = frame.to_ndarray()[..., None]
    else:
        image = reformatter.reformat(frame, format="rgb24").to_ndarray()
    return np.ascontiguousarray(np.rot90(image, round(frame.rotation / 90)))


def _redact_url(url: str) -> str:
    """Remove the user name, password and query, which may hold a token."""
    scheme, _, remainder = url.partition("://")
    return f"{scheme}://{remainder.rpartition('@')[2].partition('?')[0]}"
