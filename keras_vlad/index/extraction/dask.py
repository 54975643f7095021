"""Feature extraction on a Dask cluster. Workers receive the model, and read the images themselves."""

import itertools
import logging
import shutil
import tempfile
import threading
import uuid
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from keras_vlad.core.downloads import DownloadError
from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_info
from keras_vlad.core.progress import create_progress_bar
from keras_vlad.faces import Detector
from keras_vlad.index.extraction.extractor import EntryFeatures, FeatureExtractor, get_extractor_class
from keras_vlad.index.extraction.tasks import ExtractionTask
from keras_vlad.model_loader import open_model

try:
    import distributed
except ImportError as error:
    raise InputError("--scheduler needs Dask: pip install 'keras-vlad[dask]'") from error

_MAX_CHUNK_SIZE = 64
_MAX_PENDING_CHUNKS = 256
_CONNECT_TIMEOUT_SECONDS = 10
_MODEL_LOAD_LOCK = threading.Lock()


class _ModelPlugin(distributed.WorkerPlugin):
    """Sends an extractor's model files to every worker, including those that join or restart later."""

    def __init__(self, extractor: FeatureExtractor, device: str) -> None:
        model, detector = extractor.model, extractor.detector
        if detector:
            with suppress(DownloadError):  # Cropped faces need no detector, and a worker may have its own.
                detector.load()  # The default detector loads lazily, and `to_bytes` is None until then.
        self.files = {"model": model.to_bytes(), "detector": detector.to_bytes() if detector else None}
        self.suffix, self.device, self.has_detector = model.suffix, device, detector is not None
        self.settings = {name: getattr(extractor, name) for name in ("local", "matching", "every")}

    def setup(self, worker: Any) -> None:
        self.directory = Path(tempfile.mkdtemp(dir=worker.local_directory))
        for name, content in self.files.items():
            if content:
                (self.directory / f"{name}{self.suffix}").write_bytes(content)
        del self.files

    def teardown(self, worker: Any) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)

    @cached_property
    def extractor(self) -> FeatureExtractor:
        # Dask runs one task per thread, so the model is single-threaded.
        model = open_model(self.directory / f"model{self.suffix}", device=self.device, threads=1)
        detector = Detector(next(self.directory.glob("detector.*"), None)) if self.has_detector else None
        return get_extractor_class(model.info)(model, detector, **self.settings)


def extract_on_cluster(
    extractor: FeatureExtractor, tasks: Sequence[ExtractionTask], address: str, device: str
) -> Generator[list[EntryFeatures]]:
    """Yields `extractor.extract(tasks)`, computed by the workers. Dask reschedules after a worker dies."""
    try:
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler is reachable at {address}. Run `dask scheduler`.") from error
    name = f"keras-vlad-{uuid.uuid4().hex}"
    with _suppress_client_logs(), client, create_progress_bar("Embedding", len(tasks)) as progress:
        client.register_plugin(_ModelPlugin(extractor, device), name=name)
        thread_count = sum(client.nthreads().values())
        if not thread_count:
            log_info(f"Waiting for a worker to join {address}.")
        chunk_size = min(_MAX_CHUNK_SIZE, len(tasks) // (8 * max(thread_count, 1)) + 1)
        futures = (
            client.submit(_extract, name, chunk, _get_enrolled(extractor, chunk), pure=False, priority=-index)
            for index, chunk in enumerate(_split_into_chunks(tasks, chunk_size))
        )
        pending = deque(itertools.islice(futures, max(_MAX_PENDING_CHUNKS, 4 * thread_count)))
        try:
            while pending:
                results = pending.popleft().result()
                progress.update(len(results))
                yield from results
                pending.extend(itertools.islice(futures, 1))
        except distributed.KilledWorker as error:
            raise InputError("Dask workers were killed repeatedly. Increase `--memory-limit`.") from error
        except CancelledError as error:
            raise InputError(f"Lost the scheduler at {address}. Restart it, and run again.") from error
        finally:
            if client.status == "running":
                with suppress(OSError):
                    client.cancel(list(pending))
                    client.unregister_worker_plugin(name)


def _split_into_chunks(tasks: Sequence[ExtractionTask], chunk_size: int) -> Iterator[list[ExtractionTask]]:
    """Yields chunks of about `chunk_size`. A person's images share one, as face selection compares them."""
    last_indices = {task.item.person: index for index, task in enumerate(tasks) if task.item.person}
    start, last_index = 0, 0
    for index, task in enumerate(tasks):
        last_index = max(last_index, last_indices.get(task.item.person or "", index))
        if index == last_index and (index + 1 - start >= chunk_size or index + 1 == len(tasks)):
            yield list(tasks[start : index + 1])
            start = index + 1


def _get_enrolled(extractor: FeatureExtractor, tasks: Sequence[ExtractionTask]) -> dict[str, np.ndarray]:
    """Returns the stored descriptors of each person in `tasks`."""
    people = {task.item.person for task in tasks if task.item.person}
    lookup = extractor.get_enrolled_descriptors
    return {person: lookup(person) for person in people} if lookup else {}


@contextmanager
def _suppress_client_logs() -> Iterator[None]:
    """Suppresses the tracebacks that Dask's client logs for a lost scheduler, which is reported once."""
    logger = logging.getLogger("distributed.client")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _extract(
    plugin_name: str, tasks: list[ExtractionTask], enrolled: dict[str, np.ndarray]
) -> list[list[EntryFeatures]]:
    plugin: Any = distributed.get_worker().plugins[plugin_name]
    with _MODEL_LOAD_LOCK:
        extractor = plugin.extractor
    return list(replace(extractor, get_enrolled_descriptors=enrolled.get).extract(tasks))
