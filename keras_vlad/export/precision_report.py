"""The size, speed and retrieval accuracy of a float16 or int8 export, relative to float32."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from keras_vlad.numerics.normalization import l2_normalize
from keras_vlad.runtime.ort_session import ExecutionProvider, open_session
from keras_vlad.runtime.probes import Arrays

MIN_COSINE = 0.9
MIN_TOP3_AGREEMENT = 0.9


@dataclass(frozen=True, kw_only=True)
class PrecisionReport:
    """A comparison with the float32 export for the same target. Each sample queries all other samples.

    Args:
        sample_count: The number of inputs compared.
        provider: The execution provider that ran them.
        size: The file size, as a fraction of float32's.
        seconds, float32_seconds: The median latencies for one input.
        cosine: The mean cosine similarity between a sample's two descriptors.
        agreement: The fraction of samples whose best match is also the best in float32.
        top3_agreement: The fraction whose best match is in float32's top 3, or within 0.001 of it.
    """

    sample_count: int
    provider: str
    size: float
    seconds: float
    float32_seconds: float
    cosine: float
    agreement: float
    top3_agreement: float

    @property
    def passed(self) -> bool:
        """Whether `cosine` and `top3_agreement` reach their minimums."""
        return self.cosine >= MIN_COSINE and self.top3_agreement >= MIN_TOP3_AGREEMENT

    def __str__(self) -> str:
        return (
            f"Beside float32, on {self.sample_count} samples:\n"
            f"  size             {self.size:.0%}\n"
            f"  speed            {self.float32_seconds / self.seconds:.2f}x "
            f"({self.seconds * 1000:.1f} ms each on {self.provider})\n"
            f"  top-1 agreement  {self.agreement:.0%}\n"
            f"  within top 3     {self.top3_agreement:.0%} (at least {MIN_TOP3_AGREEMENT:.0%})\n"
            f"  mean cosine      {self.cosine:.4f} (at least {MIN_COSINE})"
        )


def compare_with_float32(
    path: Path, float32_path: Path, samples: Sequence[Arrays], provider: ExecutionProvider
) -> PrecisionReport:
    """Runs both ONNX files on `samples`, each a batch of one, and compares their descriptors."""
    actual, seconds = _embed_samples(path, samples, provider)
    expected, float32_seconds = _embed_samples(float32_path, samples, provider)
    self_match_penalty = 3 * np.eye(len(samples))
    best_matches = (actual @ actual.T - self_match_penalty).argmax(axis=1)
    expected_scores = expected @ expected.T - self_match_penalty
    match_scores = expected_scores[np.arange(len(samples)), best_matches, None]
    return PrecisionReport(
        sample_count=len(samples),
        provider=provider.name,
        size=path.stat().st_size / float32_path.stat().st_size,
        seconds=seconds,
        float32_seconds=float32_seconds,
        cosine=float(1 - np.square(actual - expected).sum(axis=1).mean() / 2),
        agreement=float(np.mean((expected_scores > match_scores + 1e-6).sum(axis=1) == 0)),
        top3_agreement=float(np.mean((expected_scores > match_scores + 1e-3).sum(axis=1) < 3)),
    )


def _embed_samples(
    path: Path, samples: Sequence[Arrays], provider: ExecutionProvider
) -> tuple[np.ndarray, float]:
    """Returns unit descriptors and the median latency. A feature map is averaged over its positions."""
    session, vectors, latencies = open_session(path, provider), [], []
    for inputs in samples:
        start = time.perf_counter()
        output = np.atleast_2d(session.run(None, inputs)[0][0])
        latencies.append(time.perf_counter() - start)
        vectors.append(output.reshape(-1, output.shape[-1]).mean(axis=0))
    return l2_normalize(np.array(vectors, float)), statistics.median(latencies)
