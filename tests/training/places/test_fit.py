import shutil

import keras
import numpy as np
import pytest

from keras_vlad import data, losses, zoo
from keras_vlad.core.errors import TrainingError
from keras_vlad.training.places import stage as place_stage
from tests import tiny
from tests.training.textures import compute_recall_at_1

OTHER_LOSSES = "contrastive", "multi_similarity"
HIGH_RATES = {"learning_rate": 0.01, "assignment_factor": 1, "trunk_learning_rate": 0.02}


@pytest.mark.parametrize(
    "settings",
    [{}, {"recipe": "paper"}, *({"loss": loss, "trunk_learning_rate": 5e-3} for loss in OTHER_LOSSES)],
)
def test_recipes_improve_validation_recall(textures, settings):
    (train, val), model = textures, tiny.build_place_model()
    frozen = model.get_weights()[0]
    history = model.fit(train, validation_data=val, epochs=16, **settings).history
    assert compute_recall_at_1(model, val) == model.kept_logs["val_recall_at_1"]
    assert model.kept_logs["val_recall_at_1"] > model.starting_logs["val_recall_at_1"] + 0.03
    monitored = history["val_recall_at_5" if "recipe" in settings else "val_recall_at_1"]
    np.testing.assert_allclose(history["val_loss"], 1 - np.array(monitored))
    assert np.array_equal(model.get_weights()[0], frozen)


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_zero_gradients_do_not_improve_recall(textures, monkeypatch, recipe):
    (train, val), model, objective = (
        textures,
        tiny.build_place_model(),
        place_stage.PlaceStage.compute_objective,
    )

    def zero_objective(*arguments):
        loss, logs = objective(*arguments)
        return 0 * loss, logs

    monkeypatch.setattr(place_stage.PlaceStage, "compute_objective", zero_objective)
    history = model.fit(train, validation_data=val, recipe=recipe, epochs=12).history
    assert max(history["val_recall_at_1"]) < model.starting_logs["val_recall_at_1"] + 0.02


def test_trunk_blend_interpolates_backbone_weights(train):
    start, reference, blended = (tiny.build_place_model() for _ in range(3))
    reference.fit(train, epochs=2, validation_split=0, **HIGH_RATES)
    blended.fit(train, epochs=2, validation_split=0, trunk_blend=0.25, **HIGH_RATES)
    for old, new, actual in zip(
        *(model.trunk.get_weights() for model in (start, reference, blended)), strict=True
    ):
        np.testing.assert_allclose(actual, 0.75 * old + 0.25 * new, atol=1e-6)
    assert tiny.have_equal_weights(reference.pooling, blended.pooling)


@pytest.mark.parametrize("has_enough_queries", [True, False])
def test_starter_blend_applies_only_with_enough_queries(train, has_enough_queries):
    start, reference, blended = models = [tiny.build_place_model() for _ in range(3)]
    for model in models:
        model.adapt(train.photos[:4])
        model.vocabulary = "starter"
    options = {
        "epochs": 2,
        "validation_split": 0,
        "keep_starter_from": 1 if has_enough_queries else 10**6,
        **HIGH_RATES,
    }
    reference.fit(train, **options)
    blended.fit(train, starter_blend=0.25, **options)
    for old, new, actual in zip(*(model.pooling.get_weights() for model in models), strict=True):
        np.testing.assert_allclose(
            actual, 0.75 * old + 0.25 * new if has_enough_queries else new, rtol=1e-5, atol=1e-5
        )
    assert (start.vocabulary, blended.vocabulary) == ("starter", "fitted")


def test_last_layer_factor_scales_learning_rate(train):
    start, trained = (zoo.build("netvlad_dinov2_small", weights=None, image_size=(28, 42)) for _ in range(2))
    trained.set_weights(start.get_weights())
    trained.fit(train, epochs=1, steps_per_epoch=1, validation_split=0, train_from="block11", trunk_blend=1)
    max_updates = [
        max(
            np.abs(new - old).max()
            for new, old in zip(after.get_weights(), before.get_weights(), strict=True)
        )
        for after, before in zip(trained.trunk.layers[-3:], start.trunk.layers[-3:], strict=True)
    ]
    np.testing.assert_allclose(max_updates, [0, 5e-5, 2e-4], rtol=0.02)  # Adam's first step is its rate.


def test_version_3_dinov2_checkpoint_resumes_from_block_11(train, tmp_path, monkeypatch):
    (model := zoo.build("netvlad_dinov2_small", weights=None, image_size=(28, 42))).save(tmp_path / "m.keras")
    options = {"steps_per_epoch": 1, "validation_split": 0, "checkpoint": tmp_path / "run"}
    with monkeypatch.context() as patch:
        patch.setattr("keras_vlad.training.checkpoint.VERSION", 3)
        model.train_from("block11")
        model.fit(train, epochs=1, **options)
    resumed = zoo.load(tmp_path / "m.keras")
    assert len(resumed.fit(train, epochs=2, **options).history["loss"]) == 2
    assert [layer.trainable for layer in resumed.trunk.layers[-3:]] == [False, True, True]


def test_seed_is_reproducible_and_augment_changes_weights(train):
    models = [tiny.build_place_model() for _ in range(3)]
    for model, augment in zip(models, [True, True, False], strict=True):
        model.fit(train, epochs=1, augment=augment, seed=7, validation_split=0)
    assert tiny.have_equal_weights(models[0], models[1])
    assert not tiny.have_equal_weights(models[0], models[2])


def test_assignment_factor_scales_learning_rate(train):
    model = tiny.build_place_model()
    model.adapt(train)
    before = model.pooling.get_weights()
    model.fit(train, epochs=1, steps_per_epoch=1, validation_split=0)  # Adam's first step equals the rate.
    steps = [np.abs(new - old).max() for new, old in zip(model.pooling.get_weights(), before, strict=True)]
    np.testing.assert_allclose(steps, [2e-3, 0.1, 0.1], rtol=0.01)


def test_best_epoch_is_restored(train, val, monkeypatch):
    model, states, scores = tiny.build_place_model(), [], iter([0.1, 0.2, 0.5, 0.3])
    monkeypatch.setattr(
        place_stage.PlaceStage, "compute_validation_metrics", lambda _: {"val_recall_at_1": next(scores)}
    )
    recorder = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: states.append(model.get_weights()))
    model.fit(train, validation_data=val, epochs=3, callbacks=[recorder])
    assert [all(map(np.array_equal, model.get_weights(), state, strict=True)) for state in states] == [
        False,
        True,
        False,
    ]
    assert model.kept_logs["val_recall_at_1"] == 0.5


def test_train_from_freezes_and_unfreezes_layers():
    model = tiny.build_place_model()
    for lowest, count in [("pooling", 0), ("low", 4), ("high", 2)]:
        model.train_from(lowest)
        assert len(model.trunk.trainable_weights) == count


@pytest.mark.parametrize("cache_gb", [1, 0])
def test_frozen_layers_run_once_per_image(train, val, frozen_batch_sizes, monkeypatch, cache_gb):
    frozen = place_stage.FrozenBackbone

    def create_checked_backbone(layers, *arguments):
        assert layers[-1].name == "low"
        return frozen(layers, *arguments)

    monkeypatch.setattr(place_stage, "FrozenBackbone", create_checked_backbone)
    tiny.build_place_model().fit(train, validation_data=val, epochs=2, cache_gb=cache_gb)
    assert sum(frozen_batch_sizes) == len(train) + len(val)


def test_callbacks_receive_complete_model(train, val, tmp_path):
    model, callbacks = tiny.build_place_model(), keras.callbacks
    user_callbacks = [
        callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras"),
        callbacks.CSVLogger(tmp_path / "log.csv"),
        callbacks.LearningRateScheduler(lambda epoch: 0.0 if epoch else 0.01),
        callbacks.EarlyStopping(patience=1),
    ]
    assert len(model.fit(train, validation_data=val, epochs=9, callbacks=user_callbacks).epoch) == 2
    first, second = (zoo.load(tmp_path / f"{epoch}.keras") for epoch in (1, 2))
    assert tiny.have_equal_weights(first, second)
    assert model.history.history["val_recall_at_1"][-1] == compute_recall_at_1(second, val)
    assert "val_recall_at_5" in (tmp_path / "log.csv").read_text()


def test_compiled_optimizer_and_loss_are_used(train):
    model, optimizer = tiny.build_place_model(), keras.optimizers.SGD(0.0)
    model.adapt(train)
    before = model.get_weights()
    model.compile(optimizer, losses.RankingLoss(margin=4))
    for _ in range(2):
        assert model.fit(train, epochs=1, steps_per_epoch=2).history["active_triplets"] == [1]
    assert int(optimizer.iterations) == 2
    assert all(map(np.array_equal, model.get_weights(), before, strict=True))
    model.fit(train, epochs=1, learning_rate=0.1, validation_split=0)
    assert not all(map(np.array_equal, model.get_weights(), before, strict=True))
    with pytest.raises(ValueError, match="`margin` is for the recipe's loss"):
        model.fit(train, margin=0.2)
    model.compile("adam", "mse")
    with pytest.raises(ValueError, match="pass arrays"):
        model.fit(train)


@pytest.mark.parametrize("pooling", ["max", "gem"])
def test_paper_recipe_trains_baselines(textures, pooling):
    history = (
        tiny.build_place_model(pooling).fit(textures[0], recipe="paper", epochs=8, validation_split=0).history
    )
    assert history["loss"][-1] < 0.8 * history["loss"][0]


def test_interrupted_run_resumes_to_same_weights(train, val, tmp_path):
    options = {
        "validation_data": val,
        "epochs": 3,
        "checkpoint": tmp_path / "run",
        "trunk_blend": 0.5,
        **HIGH_RATES,
    }

    def interrupt(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    reference, resumed = tiny.build_place_model(), tiny.build_place_model()
    expected = reference.fit(train, **options | {"checkpoint": None}).history
    with pytest.raises(KeyboardInterrupt):
        tiny.build_place_model().fit(
            train, **options, callbacks=[keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)]
        )
    epochs = []
    count = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: epochs.append(epoch))
    assert resumed.fit(train, **options, callbacks=[count]).history == expected
    assert epochs == [2]
    assert tiny.have_equal_weights(reference, resumed)

    with pytest.raises(ValueError, match="another data"):
        tiny.build_place_model().fit(val, **options)
    (tmp_path / "run").write_bytes((tmp_path / "run").read_bytes()[:500])
    with pytest.raises(ValueError, match="corrupt"):
        tiny.build_place_model().fit(train, **options)


def test_collapse_and_divergence_raise_in_first_epoch(train):
    model = tiny.build_place_model()
    model.adapt(train)
    model.pooling.centres.assign(np.full(model.pooling.centres.shape, 1e4))
    with pytest.raises(TrainingError, match="collapsed"):
        model.fit(train, epochs=1)
    model = tiny.build_place_model()
    with pytest.raises(TrainingError, match="diverged"):
        model.fit(train, epochs=1, learning_rate=1e38, trunk_learning_rate=1e38, batch_size=2)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def test_directory_is_split_geographically_and_corrupt_images_are_skipped(streets, tmp_path, captured_logs):
    for part in ("database", "queries"):
        shutil.copytree(streets / "train" / part, tmp_path, dirs_exist_ok=True)
    (tmp_path / "@500001@4000000@.png").write_bytes(b"broken")
    (tmp_path / "@502301@4000000@.png").write_bytes(b"broken")
    history = tiny.build_place_model().fit(data.places(tmp_path), epochs=1).history
    text = captured_logs()
    assert "val_recall_at_1" in history
    assert "held out" in text and "@500001@" in text and "@502301@" in text


def test_validation_of_mixed_sizes_matches_embed(train, tmp_path):
    val = data.places(tiny.write_street(tmp_path, 6, seed=3))
    for image in val.photos[::3]:
        tiny.Image.open(image).resize((32, 64)).save(image)
    model = tiny.build_place_model(image_size=None)
    history = model.fit(
        train.drop_indices(range(8, 48)).drop_indices(range(12, 32)), validation_data=val, epochs=1
    ).history
    assert history["val_recall_at_1"] == [compute_recall_at_1(model, val)]


def test_mixed_precision_trains(train):
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = tiny.build_place_model()
        history = model.fit(train, epochs=12, validation_split=0, **HIGH_RATES).history
    finally:
        keras.config.set_dtype_policy("float32")
    assert history["loss"][-1] < history["loss"][0]


def test_invalid_arguments_are_rejected(train, streets):
    model = tiny.build_place_model()
    with pytest.raises(ValueError, match="Did you mean 'margin'"):
        model.fit(train, margn=1)
    with pytest.raises(ValueError, match="Did you mean 'paper'"):
        model.fit(train, recipe="papr")
    with pytest.raises(ValueError, match=r"data\.places"):
        model.fit(streets / "train")
    with pytest.raises(ValueError, match="`shuffle` only works on arrays"):
        model.fit(train, shuffle=False, batch_size=None, validation_freq=1)
    with pytest.raises(ValueError, match="No layer of this model is trainable"):
        tiny.build_place_model("max").fit(train, train_from="pooling")
