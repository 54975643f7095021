"""Base class of zoo models: adds compiling, training, saving and exporting to a network."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, override

import h5py
import keras
from keras.optimizers import LossScaleOptimizer

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_info
from keras_vlad.core.output_guard import KERAS_MODEL, OutputKind, write_output
from keras_vlad.export.auto_export import get_cached_encoder, select_fastest_embedder
from keras_vlad.losses.pairs import PairLoss, RankingLoss
from keras_vlad.models import PoolingNetwork
from keras_vlad.models.keras_compat import get_compile_arguments, get_optimized_variables
from keras_vlad.runtime.embedder import Embedder
from keras_vlad.training.optimizers import RECIPE_NAME, unwrap_optimizer
from keras_vlad.training.pair_sampler import ensure_positive_pairs
from keras_vlad.zoo.exporting import export_model

if TYPE_CHECKING:
    from keras_vlad.export.onnx_file import ExportReport
    from keras_vlad.runtime.parity import ParityReport


class ZooModel(PoolingNetwork):
    """Base class of the place and set models. Create one with `zoo.build` or `zoo.load`."""

    optimizer: keras.Optimizer
    dataset_class: ClassVar[type]  # The dataset type for which `fit` runs the preset's recipe.

    def compile(self, optimizer: Any = None, loss: Any = None, *args: Any, **kwargs: Any) -> None:
        """Compiles as in Keras. The recipe chooses an omitted `optimizer` or `loss`.

        Training on arrays uses no recipe, and defaults to Adam with learning rate 1e-4 and `RankingLoss`.
        """
        optimizer = keras.optimizers.Adam(1e-4, name=RECIPE_NAME) if optimizer is None else optimizer
        super().compile(optimizer, RankingLoss(name=RECIPE_NAME) if loss is None else loss, *args, **kwargs)

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Trains the model, after adapting its vocabulary if that is not fitted yet.

        On a `Places` or `Identities` dataset, runs a recipe and restores the best validated weights, which
        may be the initial ones. On arrays or a `tf.data.Dataset`, runs Keras' `fit` with the compiled loss.

        Args:
            x: The training data.
            y: Targets, for arrays only.
            *args: Further arguments of Keras' `fit`, for arrays only.
            **kwargs: `validation_data`; `recipe`, one of `"default"`, `"long"` and `"paper"`; any field of
                that recipe, such as `epochs`; and run options such as `callbacks` and `checkpoint`.
                A place model also takes `dim`, the dimension to reduce its descriptor to.
        """
        if not self.compiled:
            self.compile()
        if not isinstance(x, self.dataset_class):
            return self._fit_arrays(x, y, *args, **kwargs)
        if y is not None or args:
            raise InputError(f"With {self.dataset_class.__name__}, pass the other `fit` arguments by name.")
        return self._fit_recipe(x, **kwargs)

    def save(
        self, filepath: StrPath, overwrite: bool = True, *, include_optimizer: bool = True, **kwargs: Any
    ) -> None:
        """Writes a `.keras` file atomically, with the compile config.

        With `include_optimizer`, the file also contains the optimizer state from training on arrays.
        """
        _check_overwrite(filepath, overwrite)
        if kwargs.get("zipped") is False:
            raise InputError("A zoo model is saved as one .keras file. Omit `zipped=False`.")
        with (
            write_output(filepath, KERAS_MODEL) as temporary_path,
            self._use_savable_optimizer(include_optimizer),
        ):
            super().save(temporary_path, **kwargs)

    def save_weights(
        self, filepath: StrPath, overwrite: bool = True, max_shard_size: float | None = None
    ) -> None:
        """Saves weights as in Keras, including the whitening. An unsharded file is written atomically."""
        _check_overwrite(filepath, overwrite)
        if max_shard_size:
            return super().save_weights(filepath, max_shard_size=max_shard_size)
        with write_output(filepath, OutputKind("a weights file", (), _is_zoo_weights_file)) as temporary_path:
            super().save_weights(temporary_path)

    def export(
        self,
        filepath: StrPath,
        format: str | None = None,
        verbose: bool | None = None,
        input_signature: Any = None,
        *,
        target: str | None = None,
        precision: str | None = None,
        photos: Any = None,
        **kwargs: Any,
    ) -> ExportReport | ParityReport:
        """Exports the model for inference, checks the file against the model, and returns the report.

        Args:
            filepath: The output path.
            format: `"tf_saved_model"` or `"onnx"`. Defaults to ONNX if `filepath` ends in `.onnx`.
            verbose: Whether to log the report.
            input_signature: A list with one `keras.InputSpec` or `tf.TensorSpec`, or with a dict of them,
                that defines the exported inputs. By default, the inputs are uint8 images of any size.
            target: See `export.to_onnx`.
            precision: See `export.to_onnx`.
            photos: Sample inputs; see `export.to_onnx`.
            **kwargs: Keras' backend-specific options, which are rejected with a list of the valid ones.
        """
        options = {"target": target, "precision": precision, "photos": photos}
        options = {name: value for name, value in options.items() if value is not None}
        report = export_model(self, filepath, format, input_signature, options | kwargs)
        if verbose:
            log_info(str(report))
        return report

    def quantize(self, *args: Any, **kwargs: Any) -> None:
        """Raises `InputError`: unlike `export`, Keras quantizes no convolutions and checks no outputs."""
        raise InputError(
            'Quantize on export: model.export("model.onnx", precision="int8", photos=directory).'
        )

    @override
    def to_standalone(self, device: str = "cpu") -> Embedder:
        return get_cached_encoder(self, device)

    @override
    def select_fastest(self, image_count: int, /, device: str = "cpu") -> Embedder:
        return select_fastest_embedder(self, image_count) if device == "cpu" else self.to_standalone(device)

    @override
    def get_compile_config(self) -> dict[str, Any]:
        config = super().get_compile_config()
        # The backend that loads the file decides whether to use XLA.
        return config and config | {"jit_compile": "auto", "has_state": self._is_optimizer_current()}

    @override
    def compile_from_config(self, config: dict[str, Any]) -> None:
        arguments = keras.saving.deserialize_keras_object(config)
        has_state = arguments.pop("has_state")
        self.compile(**arguments)
        if has_state:
            self.optimizer.build(self.trainable_variables)

    def _fit_recipe(self, dataset: Any, **kwargs: Any) -> keras.callbacks.History:
        """Runs the preset's recipe on an instance of `dataset_class`."""
        raise NotImplementedError

    def _prepare_for_arrays(self, x: Any) -> None:
        """Prepares the model for Keras' `fit` on `x`."""
        raise NotImplementedError

    def _fit_arrays(self, x: Any, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        loader = f"keras_vlad.data.{self.dataset_class.__name__.lower()}(path)"
        if isinstance(x, str | Path) or type(x).__module__.startswith("keras_vlad."):
            raise InputError(f"{self.name} trains on {loader} or on arrays. Received: x={x}.")
        try:
            arguments = inspect.signature(super().fit).bind(x, *args, **kwargs).arguments
        except TypeError as error:
            raise InputError(
                f"On arrays, `fit` takes only Keras' arguments ({error}). Set the learning rate and the "
                f"loss with `compile`. Recipes and their settings require {loader}."
            ) from error
        if isinstance(self.loss, PairLoss):
            arguments = ensure_positive_pairs(arguments)
        self._prepare_for_arrays(x)
        if self.optimizer.built and not self._is_optimizer_current():
            self.compile(**get_compile_arguments(self) | {"optimizer": self._clone_compiled_optimizer()})
        self.trained, self.kept_logs = True, {}
        return super().fit(**arguments)

    def _is_optimizer_current(self) -> bool:
        """Returns whether the optimizer is the compiled one, built for the current trainable variables."""
        if unwrap_optimizer(self.optimizer) is not unwrap_optimizer(get_compile_arguments(self)["optimizer"]):
            return False
        variable_ids = [id(variable) for variable in get_optimized_variables(self.optimizer)]
        return bool(variable_ids) and variable_ids == [id(variable) for variable in self.trainable_variables]

    def _clone_compiled_optimizer(self) -> keras.Optimizer:
        optimizer = get_compile_arguments(self)["optimizer"]
        return optimizer.from_config(optimizer.get_config())

    @contextmanager
    def _use_savable_optimizer(self, keep_state: bool) -> Iterator[None]:
        """Temporarily replaces an optimizer whose state cannot be reloaded, such as a running recipe's."""
        if not self.compiled or (keep_state and self._is_optimizer_current()):
            yield
            return
        original, self.optimizer = self.optimizer, self._clone_compiled_optimizer()
        if self.dtype_policy.name == "mixed_float16" and not isinstance(self.optimizer, LossScaleOptimizer):
            self.optimizer = LossScaleOptimizer(self.optimizer)  # As `compile` will on loading.
        try:
            yield
        finally:
            self.optimizer = original


def _check_overwrite(path: StrPath, overwrite: bool) -> None:
    if not overwrite and Path(path).exists():
        raise InputError(f"{path} exists, and `overwrite` is False.")


def _is_zoo_weights_file(path: Path) -> bool:
    with h5py.File(path) as file:
        return "vars/state" in file
