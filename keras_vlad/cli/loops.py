"""The `keras-vlad loops` command."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from keras_vlad.cli import options
from keras_vlad.core.log import log_info
from keras_vlad.core.output_guard import FIGURE, write_optional_output


def loops(
    model: options.Model,
    sequence: Annotated[Path, Argument(help="A video, or a directory of frames named in temporal order.")],
    truth: Annotated[Path | None, Option(help="Ground truth: an image or table of matching frames.")] = None,
    out: Annotated[Path | None, Option(metavar="F.png", help="Plot the loops to this file.")] = None,
    as_json: options.AsJson = False,
    every: options.Every = None,
    weights: options.Weights = None,
    image_size: options.ImageSize = None,
    device: options.Device = "cpu",
) -> None:
    """Detect loop closures in a sequence."""
    from keras_vlad.data.sources import require_existing_path
    from keras_vlad.index.temporal.loop_closure import find_loops, list_frames
    from keras_vlad.workflows.loops import LoopGroundTruth, plot_loops

    with write_optional_output(out, FIGURE, inputs=[sequence, truth]) as temporary_path:
        excluded_paths = [path.resolve() for path in (truth, out) if path]  # They may be among the frames.
        frames = [
            frame
            for frame in list_frames(require_existing_path(sequence), every)
            if not (isinstance(frame, Path) and frame.resolve() in excluded_paths)
        ]
        ground_truth = LoopGroundTruth.from_file(truth, len(frames)) if truth else None
        closures = find_loops(options.open_cli_model(model, weights, image_size, device), frames)
        for loop in closures:
            verdict = {"correct": ground_truth.is_correct(loop)} if ground_truth else {}
            print(json.dumps(loop.to_json() | verdict) if as_json else loop)
        summary = f"{len(closures)} of {len(frames)} frames revisit a place."
        if ground_truth:
            summary = ground_truth.format_score(closures)
        (log_info if as_json else print)(summary)
        if temporary_path:
            plot_loops(closures, len(frames), ground_truth, summary, temporary_path)
    if out:
        log_info(f"Wrote {out}")
