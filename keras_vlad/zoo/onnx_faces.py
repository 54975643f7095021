"""Zoo models on a pretrained ONNX face embedder: `ghostvlad_sface` and `ghostvlad_onnx`."""

from collections.abc import Iterator
from pathlib import Path

import keras
import onnx
from google.protobuf.message import DecodeError, Message

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.downloads import CorruptFileError, HubFile, fetch_and_read
from keras_vlad.core.errors import InputError
from keras_vlad.core.limits import ONNX_BYTES, check_file_size, check_limit
from keras_vlad.layers import GhostVLAD
from keras_vlad.media.resize import ResizeRule
from keras_vlad.models.onnx_faces import OnnxEmbedder, OnnxFaceNetwork
from keras_vlad.specs.presets import Preset
from keras_vlad.zoo.set_model import SetModel

SFACE = HubFile(
    "opencv/face_recognition_sface",
    "face_recognition_sface_2021dec.onnx",
    revision="3d7082438a6e4551e840c9b2bb60b71e8da4b524",
    sha256="0ba9fbfa01b5270c96627c4ef784da859931e02f04419c829e83484087c34e79",
)


@keras.saving.register_keras_serializable("keras_vlad")
class OnnxFaceModel(OnnxFaceNetwork, SetModel):
    """A `SetModel` on a pretrained ONNX face embedder. It works untrained, and `fit` trains only its head."""


def build_onnx_face_model(
    preset: Preset, weights: StrPath | None, scaling: str | None, pooling: GhostVLAD
) -> OnnxFaceModel:
    """Builds `preset` on the embedder in `weights`. SFace is downloaded unless a file is given."""
    is_sface, is_default = preset.backbone == "sface", weights == "imagenet"
    if weights is None or (is_default and not is_sface):
        raise InputError(f"{preset.name} needs a pretrained face embedder: pass its .onnx file as --weights.")
    if scaling is None and not is_sface:
        raise InputError(
            f"Set --scaling to the input scaling of {weights}: `arcface` for [-1, 1], as in insightface; "
            "`imagenet` for the ImageNet mean and standard deviation; or `raw` for [0, 255]."
        )
    source = SFACE.repository if is_default else Path(weights).name
    content = fetch_and_read(SFACE, _read_onnx_bytes) if is_default else _read_onnx_bytes(Path(weights))
    backbone = OnnxEmbedder(scaling or "raw", content, name="faces")
    try:
        rule, dim = ResizeRule("fixed", *backbone.embedder.image_size), backbone.embedder.dim
    except InputError as error:
        raise InputError(f"{source} cannot be used as a face embedder: {str(error).rstrip('.')}.") from error
    origin = f"{source}, {backbone.scaling} scaling"
    model = OnnxFaceModel(
        preset.name, backbone, pooling, resize_rule=rule, min_size=1, origin=origin, vector_dim=dim
    )
    model.initialize_head()
    return model


def _read_onnx_bytes(path: Path) -> bytes:
    """Returns the serialized model in `path`, with any external data inlined."""
    check_file_size(path, ONNX_BYTES)
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        total_size = path.stat().st_size + sum(_get_external_sizes(model, path.parent))
        check_limit(f"{path} with its external data", total_size, ONNX_BYTES)
        onnx.load_external_data_for_model(model, str(path.absolute().parent))
        return model.SerializeToString()
    except InputError:
        raise
    except (OSError, ValueError, DecodeError, onnx.checker.ValidationError) as error:
        raise CorruptFileError(f"{path} cannot be read, or is not a complete ONNX file. {error}") from error


def _get_external_sizes(message: Message, directory: Path) -> Iterator[int]:
    """Yields the size in bytes of each external tensor, in subgraphs and attributes too."""
    if not isinstance(message, onnx.TensorProto):
        for field, value in message.ListFields():
            if field.message_type:
                for child in [value] if isinstance(value, Message) else value:
                    yield from _get_external_sizes(child, directory)
    elif onnx.external_data_helper.uses_external_data(message):
        info = onnx.external_data_helper.ExternalDataInfo(message)
        yield info.length or (directory / info.location).stat().st_size
