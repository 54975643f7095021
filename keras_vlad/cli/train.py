"""The `keras-vlad train` command."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from keras_vlad.cli import options


def train(
    model: Annotated[str, Argument(help="A zoo name, or a .keras or .npz file to fine-tune.")],
    data: Annotated[Path, Argument(help="A place or face data set: a directory or a table.")],
    out: Annotated[Path, Option(help="Output .keras file, or .npz for a classic model.")],
    val: Annotated[Path | None, Option(help="Validation data. Default: a held-out part of DATA.")] = None,
    validation_split: Annotated[
        float | None, Option(help="Without --val: the fraction of DATA to hold out. 0 trains on all.")
    ] = None,
    epochs: Annotated[int | None, Option(min=0, help="Number of epochs. 0 only fits the vocabulary.")] = None,
    dim: Annotated[int | None, Option(min=1, help="Reduce the descriptor to this dimension.")] = None,
    recipe: Annotated[str | None, Option(help="default, long or paper.")] = None,
    train_from: Annotated[str | None, Option(help="First trainable stage, or pooling.")] = None,
    learning_rate: Annotated[float | None, Option(help="Learning rate of the pooling head.")] = None,
    trunk_learning_rate: Annotated[float | None, Option(help="Learning rate of the backbone.")] = None,
    trunk_blend: Annotated[
        float | None,
        Option(help="Fraction of the backbone's weight update to keep. Lower reduces forgetting."),
    ] = None,
    batch_size: Annotated[int | None, Option(help="Tuples, places or sets per step.")] = None,
    loss: Annotated[
        str | None,
        Option(help="Places: ranking, contrastive, multi_similarity. Faces: cosine_margin, logistic."),
    ] = None,
    positive_radius: Annotated[float | None, Option(help="Maximum distance of positives, in meters.")] = None,
    negative_radius: Annotated[float | None, Option(help="Minimum distance of negatives, in meters.")] = None,
    max_turn: Annotated[
        float | None, Option(help="Maximum heading difference of positives, in degrees.")
    ] = None,
    same_date: Annotated[bool, Option("--same-date", help="Allow positives from the query's date.")] = False,
    augment: Annotated[bool, Option("--augment", help="Apply random crops and color jitter.")] = False,
    cache_gb: Annotated[float | None, Option(min=0, help="Memory for cached frozen-layer outputs.")] = None,
    layout: options.Layout = None,
    every: options.Every = None,
    track: options.Track = None,
    offset: options.Offset = None,
    detector: options.DetectorFile = None,
    cropped: options.Cropped = False,
    weights: options.Weights = None,
    scaling: options.Scaling = None,
    image_size: options.ImageSize = None,
    seed: Annotated[int, Option(min=0, help="Random seed. Runs are reproducible.")] = 0,
    as_json: options.AsJson = False,
) -> None:
    """Train a model. Rerun the command to resume after an interruption."""
    from keras_vlad.workflows import train as workflow

    settings: dict[str, Any] = {
        "epochs": epochs,
        "validation_split": validation_split,
        "recipe": recipe,
        "trunk_blend": trunk_blend,
        "train_from": train_from,
        "learning_rate": learning_rate,
        "trunk_learning_rate": trunk_learning_rate,
        "batch_size": batch_size,
        "loss": loss,
        "positive_radius": positive_radius,
        "negative_radius": negative_radius,
        "max_turn": max_turn,
        "other_date": False if same_date else None,
        "augment": augment or None,
        "cache_gb": cache_gb,
    }
    overrides = {name: value for name, value in settings.items() if value is not None}
    metrics = workflow.train(
        model,
        data,
        out,
        val=val,
        dim=dim,
        layout=layout,
        every=every,
        track=track,
        offset=offset,
        detector=detector,
        cropped=cropped,
        weights=weights,
        scaling=scaling,
        image_size=options.parse_image_size(image_size),
        seed=seed,
        **overrides,
    )
    if as_json:
        print(json.dumps(metrics))
    elif metrics:
        print("\n".join(f"{name}  {value:.1%}" for name, value in metrics.items()))
