"""`psyolo download` against a loopback HTTP server."""

import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from psyolo.data import download
from psyolo.data.formats.discovery import read_split
from tests.support.factories import get_cli_error, run_cli

DIRECTORY_NAME = "VisDrone2019-DET-val"


def build_archive(dataset_root, prefix=f"{DIRECTORY_NAME}/", omitted_stem=None):
    buffer, directory = io.BytesIO(), dataset_root / DIRECTORY_NAME
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in sorted(directory.rglob("*")):
            if path.stem != omitted_stem:
                archive.write(path, prefix + path.relative_to(directory).as_posix())
        archive.writestr("../outside.txt", "must not be extracted")
    return buffer.getvalue()


class ArchiveHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested_paths.append(self.path)
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(self.server.body) + self.server.missing_bytes))
        self.end_headers()
        self.wfile.write(self.server.body)


@pytest.fixture
def server(synthetic_dataset, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setitem(download.SPLIT_COUNTS, "val", (4, len(read_split(synthetic_dataset, "val").boxes)))
    with HTTPServer(("127.0.0.1", 0), ArchiveHandler) as server:
        server.requested_paths, server.status, server.missing_bytes = [], 200, 0
        server.body = build_archive(synthetic_dataset)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def command(server, tmp_path):
    mirror = f"http://127.0.0.1:{server.server_port}"
    return ["download", "visdrone", "--mirror", mirror, "--out", tmp_path / "data", "--splits", "val"]


@pytest.mark.parametrize("prefix", [f"{DIRECTORY_NAME}/", ""])
def test_download_extracts_split_once_and_shows_progress(
    server, command, synthetic_dataset, tmp_path, capsys, prefix
):
    server.body = build_archive(synthetic_dataset, prefix)
    run_cli(*command)
    run_cli(*command)
    assert server.requested_paths == [f"/{DIRECTORY_NAME}.zip"]
    assert "100%" in capsys.readouterr().err
    actual, expected = read_split(tmp_path / "data", "val"), read_split(synthetic_dataset, "val")
    assert actual.compute_fingerprint() == expected.compute_fingerprint()
    assert actual.content_fingerprint == expected.content_fingerprint
    paths = [path for path in tmp_path.rglob("*") if path.parent.name not in ("images", "annotations")]
    assert sorted(path.name for path in paths) == [DIRECTORY_NAME, "annotations", "data", "images"]


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("not-found", "404"),
        ("truncated", "100 more expected"),
        ("corrupt", "is corrupt"),
        ("incomplete", "has 3 images"),
        ("oversized", "exceeds 1,000 bytes"),
    ],
)
def test_failed_download_leaves_no_files(
    server, command, synthetic_dataset, tmp_path, monkeypatch, failure, message
):
    match failure:
        case "not-found":
            server.status = 404
        case "truncated":
            server.missing_bytes = 100
        case "corrupt":
            server.body = server.body[:5000] + bytes(100) + server.body[5100:]
        case "incomplete":
            server.body = build_archive(synthetic_dataset, omitted_stem="scene_0001")
        case "oversized":
            monkeypatch.setattr(download, "MAX_ARCHIVE_BYTES", 1000)
    assert message in get_cli_error(*command)
    assert list((tmp_path / "data").iterdir()) == []


def test_incomplete_existing_split_is_reported_and_kept(server, command, tmp_path):
    (existing_path := tmp_path / "data" / DIRECTORY_NAME / "notes").mkdir(parents=True)
    assert "already exists" in get_cli_error(*command)
    assert existing_path.exists() and not server.requested_paths


def test_unknown_split_is_rejected_before_any_request(server, command):
    assert "no split 'tran'. Did you mean train?" in get_cli_error(*command, "tran")
    assert not server.requested_paths
