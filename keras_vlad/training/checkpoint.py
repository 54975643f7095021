"""The checkpoint file from which an interrupted run resumes."""

import json
import zipfile
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import InputError
from keras_vlad.core.limits import CHECKPOINT_BYTES, check_file_size
from keras_vlad.core.output_guard import CHECKPOINT, write_output
from keras_vlad.specs.recipes import TrainingRecipe

VERSION = 5
_GROUPS = ("model", "stage", "best")
_DINOV2_BLOCK_11_COUNTS = 25, 209  # Trained and total variables of NetVLAD on DINOv2, from block 11.
_REMEDY = "Delete it to restart, or use another checkpoint path."

Metadata = dict[str, Any]


@dataclass(frozen=True)
class TrainingCheckpoint:
    """The state of a run after an epoch, stored as one `.npz` file without pickle.

    Args:
        run: Metadata that identifies the run: the settings, and hashes of the initial model and the data.
            Its `defaults` key lists the settings that the user did not override.
        before: Validation logs before the current stage.
        history: Logs of every completed epoch.
        model: The model's weights.
        stage: State of the current stage: variables, optimizer variables and cached hard negatives.
        best: Variables of the current stage's best epoch.
    """

    run: Metadata
    before: dict[str, float]
    history: list[dict[str, float]]
    model: Sequence[np.ndarray]
    stage: Sequence[np.ndarray]
    best: Sequence[np.ndarray]

    def save(self, path: StrPath) -> None:
        """Writes the checkpoint atomically."""
        header = {"version": VERSION, "run": self.run, "before": self.before, "history": self.history}
        arrays = {f"{group}/{i}": array for group in _GROUPS for i, array in enumerate(getattr(self, group))}
        with write_output(path, CHECKPOINT) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, header=json.dumps(header), **arrays)

    @classmethod
    def load(cls, path: StrPath) -> Self | None:
        """Reads and migrates the checkpoint at `path`. Returns `None` if the file does not exist."""
        if not Path(path).exists():
            return None
        check_file_size(path, CHECKPOINT_BYTES)
        try:
            with np.load(path) as file:
                values = json.loads(file["header"].item())
                for group in _GROUPS:
                    values[group] = [file[name] for name in file if name.startswith(f"{group}/")]
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError, TypeError) as error:
            raise InputError(f"{path} is corrupt or is not a training checkpoint. {_REMEDY}") from error
        if values["version"] > VERSION:
            raise InputError(f"{path} was written by a newer keras-vlad. Upgrade to resume it.")
        if values["version"] == 1:
            values["run"] = _migrate_version_1(values["run"])
        if values["version"] <= 2:
            values |= {"run": _migrate_version_2(values["run"], values["history"]), "before": {}}
        if values["version"] <= 3:
            values["run"] = _migrate_version_3(values["run"], (len(values["best"]), len(values["model"])))
        if values["version"] <= 4:  # Its graph hash covers Python bytecode. The weights' hash still applies.
            values["run"].pop("graph", None)
        return cls(**{field.name: values[field.name] for field in fields(cls)})


@dataclass(frozen=True)
class RunConfig:
    """The resolved recipe, the metadata to store in checkpoints, and the checkpoint to resume, if any."""

    recipe: TrainingRecipe
    metadata: Metadata
    checkpoint: TrainingCheckpoint | None

    def resolve(self, overrides: Collection[str], path: StrPath | None) -> RunConfig:
        """Adds the settings to `metadata`, and rejects a checkpoint at `path` that is from another run.

        A resumed run may change `epochs`. Settings not in `overrides` keep their original defaults.
        """
        recipe, metadata = self.recipe, self.metadata
        defaults = sorted(asdict(recipe).keys() - {*overrides, "epochs"})
        if self.checkpoint:
            stored = self.checkpoint.run
            _check_same_run(stored, metadata, path)
            metadata = stored | metadata
            stored_defaults = {name: stored[name] for name in defaults if name in stored["defaults"]}
            recipe = recipe.with_overrides(**stored_defaults)
            _check_same_run(stored, asdict(recipe) | {"epochs": 0}, path)
        metadata = metadata | asdict(recipe) | {"epochs": 0, "defaults": defaults}
        return RunConfig(recipe, metadata, self.checkpoint)


def _check_same_run(stored: Metadata, current: Metadata, path: StrPath | None) -> None:
    if names := [name for name, value in current.items() if stored.get(name, value) != value]:
        raise InputError(f"{path} is the checkpoint of a run with another {', '.join(names)}. {_REMEDY}")


def _migrate_version_1(run: Metadata) -> Metadata:
    """Version 1 does not list the default settings, and lacks two settings of place recipes."""
    if "positive_radius" not in run:
        return run | {"defaults": []}
    added = {"assignment_factor": 1.0, "trust_headings": False}
    return run | added | {"defaults": [*added, "learning_rate", "trunk_learning_rate", "positive_radius"]}


def _migrate_version_2(run: Metadata, history: list[dict[str, float]]) -> Metadata:
    """Version 2 lacks two settings, and hashes validation faces differently."""
    has_validation = any(name.startswith("val_") for name in history[0])
    added = {"validation_split": 0.2 if has_validation else 0.0, "trunk_blend": 1.0}
    if "set_size" in run:
        run = {name: value for name, value in run.items() if name != "validation_data"}
    return run | added | {"defaults": [*run["defaults"], *added]}


def _migrate_version_3(run: Metadata, variable_counts: tuple[int, int]) -> Metadata:
    """Version 3 lacks four settings of place recipes, and `zoo.build` then trained DINOv2 from block 11."""
    if "positive_radius" not in run:
        return run
    added: Metadata = {"last_layer_factor": 1.0, "temperature": 0.05}
    added |= {"keep_starter_from": None, "starter_blend": 1.0}
    if run["train_from"] is None and variable_counts == _DINOV2_BLOCK_11_COUNTS:
        added["train_from"] = "block11"
    return run | added | {"defaults": [*run["defaults"], *added]}
