"""Face detection, alignment, tracking and embedding in images and videos. Does not import Keras."""

from keras_vlad.core.errors import NoFaceError
from keras_vlad.faces.detector import Detector
from keras_vlad.faces.face import Face, FaceResult, Track
from keras_vlad.faces.pipeline import find_faces
from keras_vlad.faces.templates import FaceSet, align_templates, aligned_people, pool_faces

__all__ = [
    "Detector",
    "Face",
    "FaceResult",
    "FaceSet",
    "NoFaceError",
    "Track",
    "align_templates",
    "aligned_people",
    "find_faces",
    "pool_faces",
]
