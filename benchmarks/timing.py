"""Interleaved timing, peak memory measurement, and Markdown output."""

import multiprocessing
import os
import platform
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def time_interleaved(
    contenders: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 5,
    warmups: int = 1,
    repeats: int = 1,
    pause: float = 0.02,
) -> dict[str, float]:
    """Returns the median seconds per call of each contender.

    The contenders are interleaved, so a change in the machine's load affects all of them equally.

    Args:
        contenders: Functions by name. One that uses a GPU must synchronize before it returns.
        rounds: Number of timed samples per contender.
        warmups: Number of untimed calls per contender, before the first round.
        repeats: Calls per sample, for functions that are too fast to time individually.
        pause: Seconds to sleep before each sample, so that the previous contender's threads stop spinning.
    """
    for function in contenders.values():
        for _ in range(warmups):
            function()
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            time.sleep(pause)
            start = time.perf_counter()
            for _ in range(repeats):
                function()
            samples[name].append((time.perf_counter() - start) / repeats)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def format_duration(seconds: float) -> str:
    """Formats `seconds` with three significant digits, in milliseconds or seconds."""
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def describe_machine() -> str:
    """Returns the CPU model and its core count."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {os.cpu_count()} cores"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a Markdown table, flushing each row as soon as `rows` yields it."""
    print("|", " | ".join(header), "|")
    print("|" + "---|" * len(header), flush=True)
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)


def run_python(*arguments: object) -> None:
    """Runs Python with `arguments` in a new process, to measure a cold start."""
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def run_in_subprocess(function: Callable, *arguments: object) -> tuple:
    """Calls `function` in a new process. Returns its result and that process's peak memory in GB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(_call_with_peak_memory, function, *arguments).result()


def _call_with_peak_memory(function: Callable, *arguments: object) -> tuple:
    return function(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
