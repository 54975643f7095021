from PIL import Image


def test_models_lists_presets_and_unknown_name_gets_suggestion(cli, tmp_path):
    assert {"netvlad_vgg16", "gem_resnet50", "ghostvlad_vectors", "vlad_sift"} <= set(
        cli("models").stdout.split()
    )
    failed = cli("train", "netvlad_vg16", tmp_path, "--out", tmp_path / "m.keras", fails=True)
    assert "Did you mean 'netvlad_vgg16'" in failed.stderr


def test_demo_exports_and_plots_matches(cli, tmp_path):
    assert "pass" in cli("demo", "--model", "netvlad_mobilenetv3", cwd=tmp_path).stdout
    assert Image.open(tmp_path / "keras-vlad-demo" / "matches.png").width == 1000
    assert "did not write" in cli("demo", "--out", tmp_path, fails=True).stderr
