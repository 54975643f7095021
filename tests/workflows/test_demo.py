from keras_vlad.workflows.demo import run_demo


def test_demo_matches_known_place_and_rejects_unknown_query(tmp_path):
    for _ in range(2):
        lines = run_demo(tmp_path, "vlad_sift").splitlines()
        assert "Match: street.jpg" in lines[0] and "No match" in lines[2]
