"""Published third-party models, keyed by the value of `weights`."""

from dataclasses import dataclass

from keras_vlad.core.downloads import HubFile, WebFile


@dataclass(frozen=True)
class PretrainedSpec:
    """A published model's file, and its fixed `(height, width)` if the file format does not imply one."""

    file: HubFile | WebFile
    image_size: tuple[int, int] | None = None


PRETRAINED_MODELS = {
    "pitts30k": PretrainedSpec(WebFile("https://cvg-data.inf.ethz.ch/hloc/netvlad/Pitts30K_struct.mat")),
    "tokyotm": PretrainedSpec(WebFile("https://cvg-data.inf.ethz.ch/hloc/netvlad/TokyoTM_struct.mat")),
    "mapillary": PretrainedSpec(
        HubFile("TobiasRobotics/Patch-NetVLAD", "mapillary_WPCA4096.pth.tar"), (480, 640)
    ),
    "megaloc": PretrainedSpec(
        HubFile(
            "gberton/MegaLoc",
            revision="a0f34722c4297ff787e022433799250180860af7",
            sha256="d4f9f2bcb60018f91eb6a8e061ed054fd55654e10c2569cf13841ea986ffb4f8",
        )
    ),
}
