"""Face detection and alignment, with OpenCV on the same model files as the reference."""

import cv2
import numpy as np
import pytest
from PIL import Image

from keras_vlad.core.downloads import DownloadError
from keras_vlad.core.errors import InputError
from keras_vlad.faces import Detector
from keras_vlad.faces.detector import MIN_SCORE, YUNET
from keras_vlad.media.crops import AlignedFace
from keras_vlad.runtime.probes import make_synthetic_images
from tests.embedders import write_embedder
from tests.server import server  # noqa: F401


@pytest.mark.parametrize("file_name", ["face_detection_yunet_2023mar.onnx", "yunet_s_dynamic.onnx"])
def test_boxes_landmarks_and_alignment_match_opencv(real_data, yunet_path, portraits, file_name):
    detector = Detector(real_data / "models" / file_name)
    reference_detector = cv2.FaceDetectorYN.create(str(yunet_path), "", (250, 220), MIN_SCORE, 0.3)
    reference_aligner = cv2.FaceRecognizerSF.create(str(real_data / "models/MobileFaceNet.onnx"), "")
    face_count = 0
    for paths in portraits[:30]:
        image = Image.open(paths[0]).crop((0, 0, 250, 220))
        bgr = np.array(image)[..., ::-1].copy()
        expected_faces = sorted(reference_detector.detect(bgr)[1].tolist())
        for face, expected in zip(detector.detect(image), expected_faces, strict=True):
            np.testing.assert_allclose([*face.box, *face.landmarks, face.score], expected, atol=0.02)
            aligned = np.array(AlignedFace("", face.landmarks).crop_image(image), float)
            expected_aligned = reference_aligner.alignCrop(bgr, np.float32(expected))[..., ::-1]
            assert np.quantile(np.abs(aligned - expected_aligned), 0.95) <= 2
            face_count += 1
    assert face_count > 30


@pytest.mark.parametrize(("side", "count"), [(80, 8), (500, 4), (2500, 1), (7000, 1)])
def test_detects_faces_of_any_size_in_12_megapixels(detector, portraits, side, count):
    image, expected = Image.new("RGB", (4000, 3000), "gray"), []
    for index, paths in enumerate(portraits[:count]):
        portrait = Image.open(paths[0])
        origin = (index * 4000 // count if count > 1 else 2000 - side // 2, 1500 - side // 2)
        image.paste(portrait.resize((side, side)), origin)
        face = max(detector.detect(portrait), key=lambda face: face.box[2])
        expected.append(np.reshape(face.landmarks, (5, 2)) * side / 250 + origin)
    actual = np.reshape([face.landmarks for face in detector.detect(image)], (-1, 5, 2))
    for landmarks in expected:
        assert np.count_nonzero(np.abs(actual - landmarks).mean(axis=(1, 2)) < 0.02 * side) == 1


def test_crop_heuristic(detector, real_data, portraits):
    def classify_faces(image, size):
        faces = detector.detect_or_assume_crop(image.resize(size))
        return ["detected" if face.landmarks else "crop" for face in faces]

    crop = Image.open(real_data / "faces/val_templates/loose_crop/1.jpg")
    blurred = crop.resize((3, 3))
    assert classify_faces(crop, crop.size) == ["crop"]
    assert classify_faces(blurred, (112, 112)) == classify_faces(blurred, (160, 160)) == ["crop"]
    assert classify_faces(crop, (600, 600)) == ["detected"]
    assert "detected" in classify_faces(Image.open(portraits[0][0]), (125, 125))
    assert classify_faces(blurred, (250, 250)) == classify_faces(blurred, (160, 90)) == []
    assert classify_faces(Image.new("RGB", (1, 1)), (5000, 1)) == []


def test_only_uncropped_images_require_the_download(server, captured_logs):  # noqa: F811
    detector, image = Detector(), Image.fromarray(make_synthetic_images(1, 112, 112)[0])
    assert len(detector.detect_or_assume_crop(image)) == 1
    assert not captured_logs()
    assert len(detector.detect_or_assume_crop(image.resize((224, 224)))) == 1
    assert "cannot be downloaded" in captured_logs()
    with pytest.raises(DownloadError, match=r"--detector.*--cropped"):
        detector.detect_or_assume_crop(image.resize((250, 250)))
    assert detector.to_bytes() is None


def test_default_model_is_verified_and_serializable(server, yunet_path, portraits, tmp_path):  # noqa: F811
    url_path = f"{YUNET.repository}/resolve/{YUNET.revision}/{YUNET.name}"
    image = Image.open(portraits[0][0])
    server.files[url_path] = yunet_path.read_bytes() + b" "
    with pytest.raises(DownloadError, match="SHA-256"):
        Detector().detect(image)

    server.files[url_path] = yunet_path.read_bytes()
    detector = Detector()
    detector.load()
    (tmp_path / "saved.onnx").write_bytes(detector.to_bytes())
    faces = detector.detect(image)
    assert faces and Detector(tmp_path / "saved.onnx").detect(image) == faces


def test_rejects_invalid_model_files(tmp_path):
    write_embedder(tmp_path / "embedder.onnx")
    with pytest.raises(InputError, match="not a YuNet"):
        Detector(tmp_path / "embedder.onnx")
    with pytest.raises(InputError, match=r"missing\.onnx cannot be read"):
        Detector(tmp_path / "missing.onnx")
