import keras
import numpy as np
import pytest
from sklearn.metrics import roc_curve

from keras_vlad import data, zoo
from keras_vlad.training.sets.sampling import SetSampler
from tests import references, tiny


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    return data.identities(tiny.write_people(tmp_path_factory.mktemp("people"), 12, seed=0))


@pytest.fixture(scope="module")
def trained(people):
    model = tiny.build_face_model(clusters=2)
    model.fit(people, epochs=12, batch_size=16, trunk_learning_rate=0.01)
    return model


def make_vectors(people, seed, faces_per_person=8):
    """Returns embedder-like vectors. A third are degraded, and those are all similar."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(people), faces_per_person)
    is_degraded = rng.random(len(labels)) < 1 / 3
    is_degraded[::4] = False
    signal = np.where(is_degraded[:, None], np.ones(32), rng.normal(size=(people, 32))[labels])
    return references.l2_normalize(signal + rng.normal(0, 0.5, signal.shape)), labels, is_degraded


def compute_tar(descriptors, labels):
    i, j = np.triu_indices(len(labels), 1)
    false, true, _ = roc_curve(labels[i] == labels[j], (descriptors @ descriptors.T)[i, j])
    return true[false <= 0.01].max()


def test_both_stages_run_and_classifier_is_not_saved(trained, people, tmp_path):
    history = trained.history.history
    assert len(history["loss"]) == 12 and len(history["val_gain_over_mean"]) == 2
    assert history["loss"][9] < history["loss"][0]
    trained.save(tmp_path / "faces.keras")
    loaded = zoo.load(tmp_path / "faces.keras")
    assert loaded.info == trained.info and not loaded.info.caution
    assert all(weight.shape != (10, 128) for weight in loaded.weights)


def test_head_matches_reference_and_weights_track_as_one_image(trained, people):
    faces = people.members[:2]
    vectors = trained.trunk.predict_on_batch(np.stack([np.asarray(tiny.Image.open(face)) for face in faces]))
    dense, scale, shift, mean, variance = trained.projection.get_weights()
    pooled = references.compute_netvlad(vectors, *references.get_parameters(trained.pooling), intra=False)
    expected = references.l2_normalize((pooled @ dense - mean) / np.sqrt(variance + 1e-6) * scale + shift)
    sets = [faces, faces[::-1], [faces[0], *[faces[1]] * 5], faces[:1]]
    actual = trained.embed_sets(sets, tracks=[[0, 1], [None, None], ["a", *"bbbbb"], [0]])
    np.testing.assert_allclose(actual[:3], [expected] * 3, atol=1e-4)
    np.testing.assert_allclose(actual[3], trained.embed(faces[:1])[0], atol=1e-5)


def test_untrained_model_reports_caution(people):
    model = tiny.build_face_model()
    with pytest.raises(ValueError, match="never been trained on faces"):
        model.embed_sets([people.members[:2]])
    model.adapt(people)
    assert "never been trained on faces" in str(model.info)


@pytest.mark.parametrize(
    ("pooling", "build", "fit"), [("mean", {}, {}), ("ghostvlad", {"ghosts": 0}, {"recipe": "paper"})]
)
def test_baselines_and_logistic_loss_train(people, pooling, build, fit):
    loss = tiny.build_face_model(pooling, **build).fit(people, epochs=4, batch_size=16, **fit).history["loss"]
    assert loss[2] < loss[0]


@pytest.mark.parametrize("interrupted_epoch", [1, 3])
def test_interrupted_run_resumes_in_either_stage(people, tmp_path, interrupted_epoch):
    options = {"epochs": 4, "set_epochs": 2, "checkpoint": tmp_path / "run"}

    def interrupt(epoch, logs):
        if epoch == interrupted_epoch:
            raise KeyboardInterrupt

    uninterrupted, resumed = tiny.build_face_model(), tiny.build_face_model()
    uninterrupted.fit(people, **options | {"checkpoint": None})
    with pytest.raises(KeyboardInterrupt):
        tiny.build_face_model().fit(
            people, **options, callbacks=[keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)]
        )
    resumed.fit(people, **options)
    assert tiny.have_equal_weights(uninterrupted, resumed, atol=1e-6)


@pytest.mark.parametrize("with_quality", [True, False])
def test_vector_head_outperforms_mean_pooling(with_quality, captured_logs):
    vectors, labels, is_degraded = make_vectors(100, seed=0)
    model = zoo.build("ghostvlad_vectors")
    model.fit(data.identities(vectors, labels, quality=1.0 - is_degraded if with_quality else None))
    assert "a gain of +" in captured_logs()

    vectors, labels, is_degraded = make_vectors(60, seed=1)
    sets, set_labels = vectors.reshape(-1, 4, 32), labels[::4]
    mean_pooling_tar = compute_tar(references.l2_normalize(sets.mean(axis=1)), set_labels)
    assert compute_tar(model.embed_sets(list(sets)), set_labels) > mean_pooling_tar + 0.1
    contributions = model.contributions(vectors)
    assert contributions[is_degraded].mean() < contributions[~is_degraded].mean() / 5
    assert "cannot be compared" in model.info.caution
    with pytest.raises(ValueError, match="members, 32"):
        model.embed_sets([np.ones((2, 5))])


def test_alternating_low_quality_vectors_do_not_mask_gain():
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(100), 6)
    signal = np.where(np.arange(600)[:, None] % 2, np.ones(32), rng.normal(size=(100, 32))[labels])
    model = zoo.build("ghostvlad_vectors")
    model.fit(data.identities(signal + rng.normal(0, 0.2, signal.shape), labels), epochs=2)
    assert model.kept_logs["val_true_accept_rate"] == 1 and model.kept_logs["val_gain_over_mean"] > 0.2


def test_gain_is_not_reported_with_too_few_impostor_pairs(captured_logs):
    zoo.build("ghostvlad_vectors").fit(data.identities(*make_vectors(15, seed=0)[:2]), epochs=1)
    text = captured_logs()
    assert "too few validation people" in text and "a gain of" not in text


def test_adapt_preserves_trained_head(trained, people, captured_logs):
    before = trained.info.fingerprint
    trained.adapt(people)
    assert trained.info.fingerprint == before and "keeps its vocabulary" in captured_logs()


def test_sets_have_one_identity_and_track_counts_once():
    people = data.identities(np.ones((12, 2)), ["b"] * 10 + ["a"] * 2, tracks=[None] + [7] * 9 + [None] * 2)
    actual = SetSampler(people).sample_sets(np.array([3, 11] * 500), 3, np.random.default_rng(0))
    assert (people.labels[actual] == people.labels[actual[:, :1]]).all()
    assert np.mean(actual[::2, 1:] == 0) == pytest.approx(0.5, abs=0.05)


def test_wrong_member_type_is_rejected(people):
    with pytest.raises(ValueError, match="trains on vectors"):
        zoo.build("ghostvlad_vectors").fit(people)
    with pytest.raises(ValueError, match="ghostvlad_vectors"):
        tiny.build_face_model().fit(data.identities(np.ones((4, 3)), [0, 0, 1, 1]))
