import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from keras_vlad import zoo

ROOT = Path(__file__).parents[2]


def build_command(strategy_name, streets, output_path):
    return shlex.join(
        [
            sys.executable,
            "-m",
            "tests.training.distributed_run",
            strategy_name,
            str(streets),
            str(output_path),
        ]
    )


def run_concurrently(first, second, prefix=(), setup_command=""):
    script = f"{setup_command}\n{first} & {second} && wait $!"
    environment = os.environ | {"KERAS_BACKEND": "tensorflow"}
    subprocess.run([*prefix, "timeout", "600", "sh", "-c", script], cwd=ROOT, env=environment, check=True)


@pytest.fixture(scope="module")
def local_runs(streets, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    run_concurrently(
        *(
            build_command(strategy_name, streets, directory / f"{strategy_name}.npz")
            for strategy_name in ("single", "mirrored")
        )
    )
    return directory


def assert_matches_single_device(path, single):
    run, single = np.load(path), np.load(single)
    assert len(run["losses"]) == 200
    np.testing.assert_allclose(run["losses"], single["losses"], rtol=1e-3)
    np.testing.assert_allclose(run["weights"], single["weights"], atol=1e-3)
    loaded = zoo.load(path.with_suffix(".keras"))
    assert np.array_equal(np.concatenate([w.ravel() for w in loaded.get_weights()]), run["weights"])


def test_mirrored_strategy_matches_single_device(local_runs):
    assert_matches_single_device(local_runs / "mirrored.npz", local_runs / "single.npz")


def test_multi_worker_strategy_shards_mining_and_matches_single_device(local_runs, streets, tmp_path):
    # TensorFlow's workers listen on every interface, so they get a network that has only the loopback one.
    isolate, loopback = ["unshare", "--map-root-user", "--net"], "ip link set lo up"
    if subprocess.run(shlex.join([*isolate, "sh", "-c", loopback]), shell=True).returncode:
        pytest.skip("needs a network namespace")
    cluster = {"worker": ["127.0.0.1:23456", "127.0.0.1:23457"]}
    configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": i}}) for i in (0, 1)]
    workers = [
        f"TF_CONFIG={shlex.quote(configs[i])} {build_command('workers', streets, tmp_path / f'{i}.npz')}"
        for i in (0, 1)
    ]
    run_concurrently(*workers, prefix=isolate, setup_command=loopback)
    first, second = np.load(tmp_path / "0.npz"), np.load(tmp_path / "1.npz")
    assert np.array_equal(first["weights"], second["weights"])
    assert first["mined"] == second["mined"] == np.load(local_runs / "single.npz")["mined"] / 2
    assert_matches_single_device(tmp_path / "0.npz", local_runs / "single.npz")
