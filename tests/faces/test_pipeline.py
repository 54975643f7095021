"""Detection, tracking and subject selection, with a real detector and embedder."""

import tracemalloc

import numpy as np
import pytest
from PIL import ExifTags, Image

from keras_vlad import data, zoo
from keras_vlad.core.errors import InputError
from keras_vlad.data.item import Item
from keras_vlad.faces import NoFaceError, align_templates, aligned_people, find_faces, pool_faces
from keras_vlad.faces.tracking import MAX_TRACK_FRAMES
from keras_vlad.media.video import frames_of
from keras_vlad.media.video_decoding import decode_frames
from keras_vlad.runtime.probes import make_synthetic_images
from tests.videos import write_video

COLUMN_WIDTH = 200


@pytest.fixture(scope="module")
def model(real_data):
    return zoo.build("ghostvlad_onnx", weights=real_data / "models/MobileFaceNet.onnx", scaling="imagenet")


@pytest.fixture(scope="module")
def speaker_clips(real_data):
    return sorted((real_data / "videos/one_speaker").iterdir())[:2]


@pytest.fixture(scope="module")
def speaker_frames(speaker_clips):
    """Two seconds of each of two speakers with the same background, at 10 frames per second."""
    return [
        [frame.to_array()[::2, ::2] for frame in decode_frames(frames_of(clip, 0.1)[:20])]
        for clip in speaker_clips
    ]


def write_group_image(path, *portrait_paths, widths=(100, 100, 100)):
    """Saves the center of each portrait in its own column, and returns `path` as a string."""
    image = Image.new("RGB", (COLUMN_WIDTH * len(portrait_paths), 300), "gray")
    for column, (portrait_path, width) in enumerate(zip(portrait_paths, widths, strict=False)):
        face = Image.open(portrait_path).crop((55, 45, 195, 205)).resize((width, width * 8 // 7))
        image.paste(face, (COLUMN_WIDTH * column + 100 - width // 2, 150 - width * 4 // 7))
    image.save(path)
    return str(path)


def get_columns(results):
    return [[int(face.item.box[0] // COLUMN_WIDTH) for face in result.faces] for result in results]


def test_each_input_yields_faces_or_an_error(model, detector, portraits, real_data, tmp_path):
    group_path = write_group_image(tmp_path / "group.jpg", *(paths[0] for paths in portraits[:3]))
    crop_path = real_data / "faces/val_templates/loose_crop/1.jpg"
    scene = make_synthetic_images(1, 300, 400)[0]
    inputs = [group_path, scene, tmp_path / "missing.jpg", crop_path, tmp_path / "missing.mp4"]
    group, empty, missing_image, cropped, missing_video = find_faces(model, detector, inputs)

    assert get_columns([group]) == [[0, 1, 2]]
    expected = model.embed([face.item.photo for face in group.faces])
    np.testing.assert_allclose([face.descriptor for face in group.faces], expected, atol=1e-5)
    assert isinstance(empty.error, NoFaceError) and not empty.faces
    assert "missing.jpg" in str(missing_image.error) and "missing.mp4" in str(missing_video.error)
    with pytest.raises(InputError, match="a single image"):
        find_faces(model, detector, group_path)
    assert cropped.faces[0].item == Item(str(crop_path))
    np.testing.assert_allclose(cropped.faces[0].descriptor, model.embed([crop_path])[0], atol=1e-5)


@pytest.mark.parametrize("side", [90, 180, 900])
def test_large_rotated_jpeg_matches_full_resolution(model, detector, portraits, tmp_path, side):
    image, exif = Image.new("RGB", (3000, 2000), "gray"), Image.Exif()
    image.paste(Image.open(portraits[0][0]).resize((side, side)), (1500, 700))
    exif[ExifTags.Base.Orientation] = 6
    image.rotate(90, expand=True).save(tmp_path / "large.jpg", exif=exif, quality=95)
    (result,) = find_faces(model, detector, [tmp_path / "large.jpg"])
    (face,), (expected,) = result.faces, detector.detect(image)
    np.testing.assert_allclose(face.item.box, expected.box, atol=0.04 * side)
    assert face.descriptor @ model.embed([face.item.photo])[0] > 0.98


def test_subject_selection(model, detector, portraits, tmp_path):
    ada, bob, cyd = portraits[:3]
    alone = write_group_image(tmp_path / "alone.jpg", ada[0])
    off_center = write_group_image(tmp_path / "off_center.jpg", cyd[0], bob[0], ada[1], widths=(100, 190, 70))
    absent = write_group_image(tmp_path / "absent.jpg", portraits[5][0])
    ambiguous = write_group_image(tmp_path / "ambiguous.jpg", bob[1], ada[2])
    close_crop = str(tmp_path / "close_crop.jpg")
    Image.open(portraits[5][0]).crop((55, 55, 195, 205)).save(close_crop)

    def find_ada(*paths, **options):
        return list(find_faces(model, detector, [Item(path, person="Ada") for path in paths], **options))

    assert get_columns(find_ada(alone, off_center)) == [[0], [2]]
    assert get_columns(find_ada(alone, off_center, absent)) == [[0], [2], []]
    assert find_ada(alone, off_center, close_crop)[2].faces  # A close crop is always accepted.
    assert get_columns(find_ada(off_center)) == [[1]]  # With one image, the dominant face is selected.
    assert "ambiguous which is Ada" in str(find_ada(ambiguous)[0].error)
    enrolled = {"Ada": find_ada(alone)[0].faces[0].descriptor[None]}
    assert get_columns(find_ada(ambiguous, get_enrolled_descriptors=enrolled.get)) == [[1]]


def test_single_speaker_is_one_pooled_track(model, detector, speaker_clips, real_data):
    clips = [*speaker_clips, real_data / "videos/carphone_distorted.mp4"]
    items = [Item(str(clip), person=clip.name) for clip in clips]
    for result in find_faces(model, detector, items, every=0.4):
        (face,) = result.faces
        assert face.track.start == 0 and face.track.end > 2.5
        assert face.track.contributions.sum() == pytest.approx(1) and face.item in face.track.frames
    expected = model.embed_sets([[frame.photo for frame in face.track.frames]])[0]
    np.testing.assert_allclose(face.descriptor, expected, atol=1e-4)


def test_tracks_bridge_short_gaps_and_end_at_cuts(model, detector, speaker_frames, tmp_path):
    ada, bob = speaker_frames
    black, scene = [np.zeros_like(ada[0])], [make_synthetic_images(1, *ada[0].shape[:2])[0]]
    occluded = np.array(ada[8:12])
    occluded[:, 30:135, 40:125] = 255
    zoomed = [np.array(Image.fromarray(frame[20:, 30:]).resize((180, 144))) for frame in ada[10:]]
    for frames, expected in [
        (ada[:8] + black * 4 + ada[12:], [(0, 1.8)]),
        (ada[:8] + list(occluded) + ada[12:], [(0, 1.8)]),
        (ada[:8] + black * 30 + ada[12:], [(0, 0.6), (3.8, 4.4)]),
        (ada[:8] + scene * 4 + ada[12:], [(0, 0.6), (1.2, 1.8)]),
        (ada[:10] + zoomed, [(0, 0.8), (1, 1.8)]),
        (ada[:10] + bob[:4] + ada[14:], [(0, 0.8), (1, 1.2), (1.4, 1.8)]),
    ]:
        (result,) = find_faces(model, detector, [write_video(tmp_path / "clip.mp4", frames)])
        assert [(round(face.track.start, 1), round(face.track.end, 1)) for face in result.faces] == expected


def test_memory_is_independent_of_track_length(model, detector, speaker_frames, tmp_path):
    def measure_peak_bytes(repeats):
        clip = write_video(tmp_path / f"{repeats}.mp4", speaker_frames[0][:10] * repeats, rate=5)
        tracemalloc.start()
        (result,) = find_faces(model, detector, [clip])
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        (face,) = result.faces
        assert MAX_TRACK_FRAMES // 2 <= len(face.members) <= MAX_TRACK_FRAMES
        assert face.members[-1].time > 1.7 * repeats
        return peak_bytes

    assert measure_peak_bytes(9) - measure_peak_bytes(4) < 1_000_000  # 50 more crops would take 1.9 MB.


def test_sets_and_datasets_contain_only_the_subject(model, detector, portraits, speaker_frames, tmp_path):
    ada, bob = portraits[:2]
    Image.fromarray(make_synthetic_images(1, 300, 400)[0]).save(tmp_path / "scene.jpg")
    paths = [ada[0], tmp_path / "scene.jpg", write_group_image(tmp_path / "two.jpg", bob[0], ada[1])]
    clip = write_video(tmp_path / "clip.mp4", speaker_frames[0][:6])
    sets = [paths, paths[1:2], [clip]]

    ada_set, empty_set, video_set = pool_faces(model, detector, sets)
    ada_faces = [member.photo for member in ada_set.members]
    assert ada_set.input_indices == (0, 2) and len(ada_set.errors) == 1
    assert ada_set.members[1].box[0] > COLUMN_WIDTH
    np.testing.assert_allclose(ada_set.descriptor, model.embed_sets([ada_faces])[0], atol=1e-5)
    assert empty_set.descriptor is None and video_set.input_indices == (0, 0, 0)

    dataset = data.identities([*paths, clip], ["ada", "ada", "ada", "speaker"])
    people = aligned_people(dataset, detector, model)
    assert people.members[:2] == ada_faces
    assert people.labels.tolist() == [0, 0, 1, 1, 1] and people.tracks.tolist() == [0, 1, 2, 2, 2]
    # Without a model, the image with two equally prominent faces is ambiguous.
    assert aligned_people(dataset, detector).labels.tolist() == [0, 1, 1, 1]

    pairs, is_genuine = np.array([[0, 1], [0, 2]]), np.array([True, False])
    templates = data.Templates(sets=sets, tracks=[[0, 1, 2], [0], [0]], pairs=pairs, is_genuine=is_genuine)
    aligned = align_templates(templates, detector, model)
    assert aligned.sets == [people.members[:2], people.members[2:]] and aligned.tracks == [[0, 2], [0, 0, 0]]
    assert aligned.pairs.tolist() == [[0, 1]] and aligned.is_genuine.tolist() == [False]
