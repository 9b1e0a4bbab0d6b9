import json

import cv2
import numpy as np
import pytest

import psyolo
from psyolo.errors import UserError
from psyolo.inference.frame import Frame
from psyolo.inference.tracking.sequences import sort_frame_paths
from psyolo.inference.video import VideoWriter
from psyolo.inference.video_reader import read_video
from tests.support.factories import get_cli_error, make_detections, run_cli
from tests.support.moving_scenes import make_ground, make_square_predictor, render_frames

# The camera jumps by the spacing of two parked cars, while a third car drives down.
CAMERA_XS = [0, 20, 0, 20, 40, 20, 40, 60, 40, 60, 40, 60]
FRAMES = list(render_frames(CAMERA_XS, [[(80, 4), (100, 4), (150, 20 + 5 * i)] for i in range(12)]))


@pytest.fixture
def stub_model(monkeypatch):
    monkeypatch.setattr("psyolo.api.predict.load", lambda weights, **options: make_square_predictor())


def write_frames(directory):
    directory.mkdir()
    for number, image in enumerate(FRAMES, 1):
        cv2.imwrite(directory / f"{number}.png", image[..., ::-1])
    return directory


def list_ids(result):
    """Return the track IDs from left to right."""
    return result.track_ids[result.boxes[:, 0].argsort()].tolist()


@pytest.mark.parametrize("options", [{}, {"tile": 96, "image_size": 96}])
def test_ids_survive_camera_jumps(options):
    first_ids, *later_ids = map(list_ids, make_square_predictor(**options).stream(FRAMES, track=True))
    assert sorted(first_ids) == [1, 2, 3]
    assert later_ids == [first_ids] * 11


@pytest.mark.parametrize(("follow_ground", "expected"), [(False, {"car": 2}), (True, {})])
def test_parked_cars_enter_zone_only_if_it_is_fixed_in_image(follow_ground, expected):
    tracker = make_square_predictor().build_tracker(zones="0,0,70,0,70,15,0,15", follow_ground=follow_ground)
    for image in FRAMES:
        assert tracker.update(image).names == ["car"] * 3
    assert tracker.get_counts()["zones"] == {"zone1": expected}


def test_boxes_below_min_score_continue_track_but_are_not_returned():
    tracker, frame = make_square_predictor().build_tracker(), Frame(FRAMES[0][:32, :32])
    assert tracker.predictor.config.min_score == 0.1
    results = [
        tracker.track_frame(frame, make_detections([0, 0, 8, 8], [score]))[1]
        for score in [0.9, *[0.2] * 70, 0.9]
    ]
    assert [result.track_ids.tolist() for result in results] == [[1], *[[]] * 70, [1]]


def test_scene_cut_ends_tracks():
    other_scene = make_ground(192, 96, seed=1)
    other_scene[4:12, 80:88] = (255, 0, 0)
    tracker = make_square_predictor().build_tracker()
    assert list_ids(list(tracker.stream([FRAMES[0], other_scene]))[1]) == [4]
    assert tracker.get_counts()["scene_cuts"] == 1


def test_update_rejects_earlier_timestamp_and_several_images():
    tracker = make_square_predictor().build_tracker()
    tracker.update(FRAMES[0], 5.0)
    with pytest.raises(UserError, match="before the previous"):
        tracker.update(FRAMES[1], 4.0)
    with pytest.raises(UserError, match="one image"):
        tracker.update(FRAMES)


def test_stream_skips_unreadable_files_only_in_directory(tmp_path, caplog):
    directory, predictor = write_frames(tmp_path / "frames"), make_square_predictor()
    (directory / "2.png").write_bytes(b"corrupt")
    (directory / "13.png").symlink_to(tmp_path / "missing.png")
    results = list(predictor.stream(directory, track=True))
    assert [int(result.path.stem) for result in results] == [1, *range(3, 13)]
    assert "2.png is not a readable image" in caplog.text
    with pytest.raises(UserError, match="not a readable image"):
        list(predictor.stream(directory / "2.png", track=True))


@pytest.mark.parametrize("follow_ground", [False, True])
def test_fixed_region_outside_frame_logs_one_warning(caplog, follow_ground):
    lines = ["gate=0,540,1920,540", "diagonal=-50,-50,500,500"]
    list(make_square_predictor().build_tracker(lines, follow_ground=follow_ground).stream(FRAMES[:2]))
    expected = [] if follow_ground else ["'gate' is outside the 192x96 frame, so its count will be 0."]
    assert caplog.messages == expected


@pytest.mark.usefixtures("stub_model")
def test_directory_and_subdirectory_with_equal_names_are_separate_sequences(tmp_path):
    write_frames(write_frames(tmp_path / "frames") / "frames")
    psyolo.predict("stub", tmp_path / "frames/**", tmp_path / "out", save="json", track=True, frames=14)
    counts = json.loads((tmp_path / "out/counts.json").read_text())
    assert {name: value["frames"] for name, value in counts.items()} == {"frames": 12, "frames-images": 2}
    assert (
        np.loadtxt(tmp_path / "out/mot/frames-images.txt", delimiter=",")[:, 0].tolist() == [1] * 3 + [2] * 3
    )


def test_frame_paths_sort_naturally_and_by_directory(tmp_path):
    expected = [tmp_path / name for name in ("a/f2.jpg", "a/f10.jpg", "a/f3.mp4", "a/f5/1.jpg", "b/1.jpg")]
    for path in expected:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert sort_frame_paths(sorted(expected)) == expected


@pytest.mark.usefixtures("stub_model")
def test_cli_tracks_video_and_directory_separately(tmp_path, caplog):
    writer = VideoWriter(tmp_path / "clip.mp4", 30, 192, 96)
    for image in FRAMES:
        writer.write(image)
    writer.close()
    sources, output_directory = [tmp_path / "clip.mp4", write_frames(tmp_path / "frames")], tmp_path / "out"
    run_cli("predict", "stub", *sources, "--track", "--lines", "gate=0,50,192,50", "--out", output_directory)

    expected = {"frames": 12, "scene_cuts": 0, "objects": {"car": 3}, "zones": {}}
    expected["lines"] = {"gate": {"down": {"car": 1}, "up": {}}}
    assert json.loads((output_directory / "counts.json").read_text()) == {
        "clip": expected,
        "frames": expected,
    }
    assert "clip: 3 tracks (3 car); gate: 1 down, 0 up" in caplog.text
    for name in ("clip", "frames"):
        rows = np.loadtxt(output_directory / "mot" / f"{name}.txt", delimiter=",")
        assert sorted(rows[:, :2].tolist()) == [[frame, i] for frame in range(1, 13) for i in (1, 2, 3)]
    assert [12, 90, 75, 8, 8, 0.9, -1, -1, -1] in np.delete(rows, 1, 1).tolist()
    entries = json.loads((output_directory / "detections.json").read_text())
    assert sorted(entry["track_id"] for entry in entries) == [1] * 24 + [2] * 24 + [3] * 24
    red, _, blue = next(read_video(output_directory / "clip.mp4", None)).image[50, 5].tolist()
    assert red > blue + 60  # the yellow line


@pytest.mark.usefixtures("stub_model")
def test_unreadable_image_shifts_no_mot_frame_number(tmp_path):
    (write_frames(tmp_path / "frames") / "2.png").write_bytes(b"corrupt")
    (tmp_path / "frames/13.png").symlink_to(tmp_path / "missing.png")
    assert len(psyolo.predict("stub", tmp_path / "frames", tmp_path / "out", save="json", track=True)) == 2
    rows = np.loadtxt(tmp_path / "out" / "mot" / "frames.txt", delimiter=",")
    assert set(rows[:, 0]) == {1, *range(3, 13)}


@pytest.mark.usefixtures("stub_model")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--lines 0,0,9,9", "requires"),
        ("--save mot", "requires"),
        ("--track --follow-ground", "no effect"),
        ("--track --save geojson", "cannot be combined"),
        ("--track --zones 0,0,9,9", "three or more points"),
    ],
)
def test_cli_rejects_invalid_tracking_options(tmp_path, arguments, message):
    source = write_frames(tmp_path / "frames")
    assert message in get_cli_error("predict", "stub", source, *arguments.split(), "--out", tmp_path / "out")
