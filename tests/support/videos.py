"""Encoded videos, and loopback servers that stream them."""

import socket
import struct
import threading
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import av
import numpy as np


def encode_video(path, times, size=(64, 48), container_options=None, rotation=0, **codec_options):
    """Write H.264 noise with a frame at each of `times`, in hundredths of a second, at a nominal 25 fps."""
    rng = np.random.default_rng(0)
    with av.open(str(path), "w", container_options=container_options) as container:
        options = {"g": "10", "preset": "veryfast", "sc_threshold": "0"} | codec_options
        stream = container.add_stream("h264", 25, options, width=size[0], height=size[1])
        stream.cctx.time_base = Fraction(1, 100)
        if rotation:
            stream.set_display_rotation(rotation)
        for time in times:
            frame = av.VideoFrame.from_ndarray(
                rng.integers(256, size=(*size[::-1], 3), dtype=np.uint8), "rgb24"
            )
            frame.pts, frame.duration = time, 4
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read_frame_times(path):
    with av.open(str(path)) as container:
        return [frame.time for frame in container.decode(video=0)]


@contextmanager
def serve_http(directory):
    """Serve `directory` on loopback. Provide the base URL and the list of requested paths."""
    requested_paths = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            requested_paths.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requested_paths
        finally:
            server.shutdown()


@contextmanager
def serve_rtsp(h264_path):
    """Stream a raw H.264 file at 25 fps to one RTSP client on loopback, over TCP. Provide the URL."""
    description = "v=0\r\ns=test\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:video\r\n"
    headers = {
        b"DESCRIBE": f"Content-Length: {len(description)}\r\n\r\n{description}",
        b"SETUP": "Session: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n\r\n",
    }

    def handle_client():
        with suppress(OSError), server.accept()[0] as connection, connection.makefile("rb") as reader:
            method = None
            while method != b"PLAY":
                lines = list(iter(lambda: reader.readline().strip(), b""))
                method = lines[0].split()[0]
                [sequence_line] = [line.decode() for line in lines if line.startswith(b"CSeq")]
                remainder = headers.get(method, "\r\n")
                connection.sendall(f"RTSP/1.0 200 OK\r\n{sequence_line}\r\n{remainder}".encode())
            frame_index = 0
            for index, unit in enumerate(h264_path.read_bytes().split(b"\0\0\1")[1:]):
                is_slice = unit[0] & 31 in (1, 5)
                header = struct.pack(">BBHII", 128, 96 + 128 * is_slice, index, 3600 * frame_index, 1)
                packet = header + unit.rstrip(b"\0")
                connection.sendall(b"$\0" + struct.pack(">H", len(packet)) + packet)
                frame_index += is_slice
            connection.shutdown(socket.SHUT_WR)
            reader.read()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=handle_client, daemon=True).start()
        yield f"rtsp://127.0.0.1:{server.getsockname()[1]}/live"
