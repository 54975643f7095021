"""Writing the descriptors of a directory to a NumPy `.npy` file or an hloc `.h5` file."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

import numpy as np

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.disk_space import check_free_space, format_size
from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_info, log_warning
from keras_vlad.core.output_guard import DESCRIPTORS, GENERATOR_MARKER, NPY_HEADER_BYTES, write_output
from keras_vlad.data.reader import read_items
from keras_vlad.faces import Detector
from keras_vlad.index.extraction.dispatch import extract_all
from keras_vlad.index.extraction.extractor import EntryFeatures, get_extractor_class
from keras_vlad.index.extraction.tasks import ExtractionTask, group_into_tasks
from keras_vlad.media.formats import open_image
from keras_vlad.model_loader import open_for_inference
from keras_vlad.runtime.embedder import Embedder


def embed_folder(
    model: StrPath | Embedder,
    photos: StrPath,
    out: StrPath,
    *,
    device: str = "cpu",
    scheduler: str | None = None,
    every: float | None = None,
    detector: StrPath | None = None,
    cropped: bool = False,
) -> list[str]:
    """Writes a descriptor for each image, or with a set model for each person, and returns their names.

    A `.npy` file has float32 rows in sorted path order, with NaN for unreadable images. A `.h5` file has a
    group for each readable image. The write is atomic.

    Args:
        model: A model, or its name or file.
        photos: A directory, a table, a video or an image.
        out: The `.npy` or `.h5` file.
        device: `"cpu"` or `"cuda"`.
        scheduler: Address of a Dask scheduler to extract the descriptors on.
        every: Video sampling interval in seconds. Frames are named `video#t=SECONDS`.
        detector: As in `Index`.
        cropped: As in `Index`.
    """
    with write_output(out, DESCRIPTORS, inputs=[model, photos]) as temporary_path:
        embedder = open_for_inference(model, device="cpu" if scheduler else device)
        info, source = embedder.info, Path(photos).resolve()
        info.require_image_input()
        extractor_class = get_extractor_class(info)
        root, has_faces = source if source.is_dir() else source.parent, extractor_class.embeds_faces
        tasks = group_into_tasks(read_items(source, people=has_faces, every=every), root, sets=has_faces)
        names = [task.get_relative_name(root) for task in tasks]
        count, byte_count = len(tasks), 4 * len(tasks) * info.dim
        check_free_space(temporary_path.parent, byte_count, "Free some space, or reduce the model's `dim`.")
        log_info(f"Writing {count:,} descriptors of dimension {info.dim:,}: {format_size(byte_count)}.")
        embedder = embedder.to_standalone(device) if scheduler else embedder.select_fastest(count, device)
        face_detector = Detector(detector) if has_faces and not cropped else None
        extractor = extractor_class(embedder, face_detector, matching=False, every=every)
        with (
            closing(extract_all(extractor, tasks, scheduler, device)) as outputs,
            temporary_path.open("w+b") as file,
        ):
            # An image has one row, so of several faces the largest and most central is used.
            results = (max(entries, key=lambda e: e.face.prominence if e.face else 0) for entries in outputs)
            if temporary_path.suffix.lower() == ".npy":
                written, consequence = _write_npy(file, results, (count, info.dim)), "their rows are NaN"
            else:
                written, consequence = _write_h5(file, results, names, tasks), "they are omitted"
        if not written:
            raise InputError(f"None of the images in {photos} could be read, so {out} was not written.")
    if written < count:
        log_warning(f"{count - written:,} of {count:,} could not be read, so {consequence}.")
    return names


def _write_npy(file: BinaryIO, results: Iterable[EntryFeatures], shape: tuple[int, int]) -> int:
    header = repr({"descr": "<f4", "fortran_order": False, "shape": shape})
    header = header.ljust(NPY_HEADER_BYTES - 11) + "\n"  # The magic string and the length take 10 bytes.
    file.write(np.lib.format.magic(1, 0) + len(header).to_bytes(2, "little") + header.encode())
    written, nan_row = 0, np.full(shape[1], np.nan)
    for result in results:
        file.write((nan_row if result.descriptor is None else result.descriptor).astype("<f4").data)
        written += result.descriptor is not None
    return written


def _write_h5(
    file: BinaryIO, results: Iterable[EntryFeatures], names: list[str], tasks: list[ExtractionTask]
) -> int:
    import h5py

    for name in names:
        if name.encode(errors="replace").decode() != name:
            raise InputError(f"Names in a .h5 file must be valid UTF-8. Received: {name!r}. Rename the file.")
    written = 0
    with h5py.File(file, "w") as archive:
        archive.attrs["generator"] = np.bytes_(GENERATOR_MARKER)
        for name, task, result in zip(names, tasks, results, strict=True):
            if result.descriptor is not None:
                archive[f"{name}/global_descriptor"] = result.descriptor
                written += 1
                if isinstance(task.model_input, str):
                    with open_image(task.model_input) as image:
                        archive[f"{name}/image_size"] = image.size
    return written
