import keras
import numpy as np

from keras_vlad.training.places.stage import PlaceStage
from tests import tiny

OPTIONS = {"batch_size": 4, "margin": 4.0, "validation_split": 0}  # 24 queries give 6 batches.


class StepRecorder(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.losses = []

    def on_epoch_begin(self, epoch, logs=None):
        self.losses.append([])

    def on_train_batch_end(self, step, logs=None):
        self.losses[-1].append(logs["loss"])


def test_epochs_may_have_different_lengths(train, monkeypatch):
    plan_rounds, lengths, recorder = PlaceStage.plan_rounds, [2, 0, 6], StepRecorder()

    def plan_truncated_rounds(stage, epoch, rng):
        yield next(plan_rounds(stage, epoch, rng))[: lengths[epoch]]

    monkeypatch.setattr(PlaceStage, "plan_rounds", plan_truncated_rounds)
    history = tiny.build_place_model().fit(train, epochs=3, callbacks=[recorder], **OPTIONS).history
    assert [len(losses) for losses in recorder.losses] == lengths
    np.testing.assert_allclose(history["loss"], [np.mean(losses or 0) for losses in recorder.losses])


def test_mining_waits_for_previous_round(train, monkeypatch):
    model, score_pairs, completed_steps = tiny.build_place_model(), PlaceStage._score_pairs, []

    def record_and_score_pairs(*args):
        completed_steps.append(int(model.optimizer.iterations.numpy()))
        return score_pairs(*args)

    monkeypatch.setattr(PlaceStage, "_score_pairs", record_and_score_pairs)
    model.fit(train, epochs=2, refresh=8, **OPTIONS)
    assert completed_steps == [0, 2, 4, 6, 8, 10]


def test_callback_can_stop_training_within_epoch(train):
    model, recorder = tiny.build_place_model(), StepRecorder()

    def stop_after_second_step(step, logs):
        model.stop_training = step == 1

    stopper = keras.callbacks.LambdaCallback(on_train_batch_end=stop_after_second_step)
    assert model.fit(train, epochs=3, callbacks=[recorder, stopper], **OPTIONS).epoch == [0]
    assert [len(losses) for losses in recorder.losses] == [2]
