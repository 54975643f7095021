import json

import numpy as np

from keras_vlad import Index
from keras_vlad.index.storage.metadata import IndexMetadata


def test_absent_keys_stay_absent():
    values = {"model": "model.onnx", "verify": False}
    metadata = IndexMetadata.from_dict(values)
    assert metadata.sets is None and metadata.verify is False
    assert metadata.to_dict() == values


def test_save_preserves_unknown_keys(tmp_path):
    index = Index(dim=2)
    index.add(np.eye(2))
    index.save(tmp_path)
    manifest_path = tmp_path / "index.json"
    manifest = json.loads(manifest_path.read_text())
    manifest["about"]["future_option"] = [1, 2]
    manifest_path.write_text(json.dumps(manifest))

    index = Index.open(tmp_path)
    index.add(np.eye(2))
    index.save(tmp_path)
    assert json.loads(manifest_path.read_text())["about"]["future_option"] == [1, 2]
