"""H.264 encoding to MP4, which common players and browsers support."""

from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np

_BT_601 = 6  # FFmpeg's ID of the color matrix that OpenCV's YUV conversion uses
_TICKS_PER_SECOND = 90_000
# A constant quantizer needs no analysis of each frame, which takes a third of the time with `crf`.
_ENCODER_OPTIONS = {"preset": "ultrafast", "qp": "23"}
# The file consists of playable one-second fragments until `close` converts it to a regular MP4.
_MUXER_OPTIONS = {"movflags": "+hybrid_fragmented", "frag_duration": "1000000", "flush_packets": "1"}


class VideoWriter:
    """Encodes frames to `path`, which stays playable if the process is killed.

    Every frame is resized to `width` and `height`, rounded up to the even numbers that H.264 requires.
    """

    def __init__(self, path: Path, fps: float, width: int, height: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.container = av.open(str(path.absolute()), "w", "mp4", container_options=_MUXER_OPTIONS)
        frame_rate = Fraction(fps).limit_denominator(1001)
        self.stream = self.container.add_stream("h264", frame_rate, _ENCODER_OPTIONS)
        self.frame_size = width + width % 2, height + height % 2
        encoder = self.stream.cctx
        encoder.width, encoder.height = self.frame_size
        encoder.pix_fmt, encoder.colorspace = "yuv420p", _BT_601
        encoder.time_base = Fraction(1, _TICKS_PER_SECOND)
        self._frame_ticks = round(_TICKS_PER_SECOND / fps)
        self._last_pts = -self._frame_ticks

    def write(self, image: np.ndarray, timestamp: float | None = None) -> None:
        """Append an RGB uint8 `image` [height, width, 3] at `timestamp` seconds, by default 1 / fps later."""
        if image.shape[1::-1] != self.frame_size:
            image = cv2.resize(image, self.frame_size, interpolation=cv2.INTER_NEAREST)
        planes: np.ndarray = cv2.cvtColor(image, cv2.COLOR_RGB2YUV_I420)
        frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
        pts = (
            self._last_pts + self._frame_ticks if timestamp is None else round(timestamp * _TICKS_PER_SECOND)
        )
        frame.pts = self._last_pts = max(pts, self._last_pts + 1)
        frame.duration = self._frame_ticks
        self.container.mux(self.stream.encode(frame))

    def close(self) -> None:
        """Flush the encoder and finalize the file."""
        with self.container:
            self.container.mux(self.stream.encode())
