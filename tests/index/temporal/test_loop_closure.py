import json

import numpy as np
import pytest
from PIL import Image

from keras_vlad import Item, classic, find_loops
from keras_vlad.core.errors import InputError
from keras_vlad.index.temporal.config import LoopConfig
from keras_vlad.index.temporal.consistency import KeyframeMatch, select_consistent_matches
from keras_vlad.index.temporal.loop_closure import Loop
from keras_vlad.index.verification.config import VerificationConfig
from keras_vlad.workflows.loops import LoopGroundTruth
from tests.streets import render_view, save_image
from tests.videos import write_video


@pytest.fixture(scope="module")
def sift():
    return classic.build("vlad_sift", image_size=(96, 128))


def make_noisy_copies(image, count):
    noise = np.random.default_rng(0).normal(0, 3, (count, *image.shape))
    return [*(image + noise).clip(0, 255).astype(np.uint8)]


def render_wall(brightness):
    return np.broadcast_to(np.linspace(brightness, brightness + 60, 128)[:, None], (96, 128, 3))


def get_frame_pairs(loops):
    return [(loop.frame, loop.match) for loop in loops]


def test_detects_forward_reverse_and_stationary_revisits(sift):
    places = [*range(22), 2, 3, 3, 3, 4, 5, 6, *range(30, 36), 15, 14, 13, 12]
    run = [render_view(place, step=frame >= 22) for frame, place in enumerate(places)]
    expected = [(frame, place) for frame, place in enumerate(places) if frame >= 22 and place < 22]
    assert get_frame_pairs(find_loops(sift, run)) == expected


def test_stationary_blank_and_isolated_matches_are_not_loops(sift):
    views = [render_view(place) for place in range(40)]
    run = [
        *views[:5],
        *make_noisy_copies(render_wall(90), 6),
        *views[5:20],
        *make_noisy_copies(views[20], 25),
        *views[21:],
        *make_noisy_copies(render_wall(120), 6),
    ]
    assert find_loops(sift, [*run, render_view(3, 1)]) == []
    assert find_loops(sift, make_noisy_copies(views[0], 20)) == find_loops(sift, views[:1]) == []


def test_slow_pan_is_not_a_loop(sift):
    scene = np.hstack([render_view(place) for place in range(3)])
    assert find_loops(sift, [scene[:, left : left + 128] for left in range(0, 250, 5)]) == []


def test_consistency_drops_outliers_and_fills_gaps():
    path = [KeyframeMatch(20 + step, step, 0.999) for step in (0, 1, 2, 3, 5, 7, 8)]
    outlier, weak, isolated = (
        KeyframeMatch(24, 1, 0.999),
        KeyframeMatch(26, 6, 0.6),
        KeyframeMatch(40, 9, 0.999),
    )
    assert select_consistent_matches([*path, outlier, weak, isolated], LoopConfig()) == sorted([*path, weak])


def test_command_scores_and_plots_directory_in_natural_order(tmp_path, cli):
    for frame, place in enumerate([*range(14), 0, 1, 2, 3]):
        save_image(tmp_path / f"{frame + 1}.png", render_view(place, step=frame >= 14))
    truth = np.zeros((18, 18), np.uint8)
    truth[[13, 14, 15, 16], [0, 0, 1, 2]] = 255
    save_image(tmp_path / "truth.bmp", truth)
    options = "--truth", tmp_path / "truth.bmp", "--json", "--out", tmp_path / "loops.png"
    result = cli("loops", "vlad_sift", tmp_path, *options)
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(line["frame"], line["match"], line["correct"]) for line in lines] == [
        (14, 0, True),
        (15, 1, True),
        (16, 2, True),
        (17, 3, False),
    ]
    assert "Found 3 of 4 revisits, with 1 false loop." in result.stderr
    assert Image.open(tmp_path / "loops.png").width > 1000


def test_video_loops_have_times(sift, tmp_path):
    video = write_video(
        tmp_path / "run.mp4", [render_view(place) for place in [*range(14), *range(4)]], rate=2
    )
    line = find_loops(sift, video)[-1].to_json()
    assert (line["frame"], line["time"], line["match"], line["match_time"]) == (17, 8.5, 3, 1.5)


def test_ground_truth_formats_and_size_check(tmp_path):
    (tmp_path / "list.csv").write_text("frame,match\n3,0\n1,4\n")
    table = np.eye(5, dtype=int)
    table[[3, 0, 4], [0, 3, 1]] = 1
    np.save(tmp_path / "table.npy", table)
    np.savetxt(tmp_path / "table.txt", table)
    for name in ("list.csv", "table.npy", "table.txt"):
        assert LoopGroundTruth.from_file(tmp_path / name, 5).pairs == {(3, 0), (4, 1)}
        with pytest.raises(InputError, match="The sequence has 4 frames"):
            LoopGroundTruth.from_file(tmp_path / name, 4)


def test_second_lap_of_synthetic_circuit_closes_loop(tmp_path):
    """Frames overlap, have noise and JPEG loss, and differ between laps in offset, stride and exposure."""
    panorama, rng = np.hstack([render_view(place) for place in range(12)]), np.random.default_rng(0)
    length = panorama.shape[1]
    first_lap, second_lap = range(0, length, 48), range(length + 12, 2 * length - 400, 40)
    offsets = [*first_lap, *second_lap]
    for frame, offset in enumerate(offsets):
        pixels = panorama.take(range(offset, offset + 128), axis=1, mode="wrap")
        pixels = (0.6 if offset >= length else 1) * pixels + rng.normal(0, 4, pixels.shape)
        save_image(tmp_path / f"{frame}.jpg", pixels.clip(0, 255).astype(np.uint8), quality=80)

    loops = find_loops("vlad_sift", tmp_path)
    errors = {loop.frame: abs(offsets[loop.frame] - length - offsets[loop.match]) for loop in loops}
    assert list(errors) == list(range(len(first_lap), len(offsets)))
    assert max(errors.values()) < first_lap.step  # Each match is one of the two nearest frames.


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (LoopConfig(), [(14, 0), (15, 1), (16, 2), (17, 3)]),
        (LoopConfig(recent_count=14), []),
        (LoopConfig(min_segment_gain=12), []),
        (LoopConfig(verification=VerificationConfig(threshold=1)), []),
    ],
)
def test_config_is_applied(sift, config, expected):
    run = [render_view(place) for place in [*range(14), *range(4)]]
    assert get_frame_pairs(find_loops(sift, run, config=config)) == expected


def test_text_output_quotes_line_separators():
    loop = Loop(14, 0, 0.9, Item("a\nb.jpg"), Item("c.jpg"))
    assert str(loop) == 'frame 14 revisits frame 0  confidence 0.90  "a\\nb.jpg"  c.jpg'


@pytest.mark.slow
def test_robot_sequence_has_no_false_loops(real_data):
    loops = find_loops("netvlad_mobilenetv3", real_data / "robot_loop" / "frames")
    truth = np.array(Image.open(real_data / "robot_loop" / "truth.bmp"))
    assert len(loops) >= 40 and all(truth[pair] for pair in get_frame_pairs(loops))
