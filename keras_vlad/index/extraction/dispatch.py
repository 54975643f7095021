"""Runs feature extraction locally or on a Dask cluster."""

from collections.abc import Generator, Sequence
from contextlib import closing

from keras_vlad.index.extraction.extractor import EntryFeatures, FeatureExtractor, log_skipped_images
from keras_vlad.index.extraction.tasks import ExtractionTask


def extract_all(
    extractor: FeatureExtractor, tasks: Sequence[ExtractionTask], scheduler: str | None, device: str
) -> Generator[list[EntryFeatures]]:
    """Yields `extractor.extract(tasks)`, and logs a warning for each unusable image.

    With a Dask `scheduler` address, its workers run the model on `device`. The model must then be standalone.
    """
    if scheduler:
        from keras_vlad.index.extraction.dask import extract_on_cluster

        results = extract_on_cluster(extractor, tasks, scheduler, device)
    else:
        results = extractor.extract(tasks)
    with closing(results):
        for features in results:
            yield list(log_skipped_images(features))
