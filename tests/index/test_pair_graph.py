import numpy as np

from keras_vlad.index.pair_graph import compute_component_sizes, find_spatial_neighbors, select_top_candidates


def test_pair_graph_selects_candidates_neighbors_and_components():
    assert select_top_candidates(np.array([[0.5, 0.9, 0.7, -0.1]]), np.array([[4, 2, 2, 1]]), 3) == [[2, 4]]
    positions = np.array([[0, 0, 0], [np.nan] * 3, [5, 0, 0], [6, 0, 0]])
    assert find_spatial_neighbors(positions, 9) == [[2, 3], [], [3, 0], [2, 0]]
    assert compute_component_sizes(np.array([[0, 1], [2, 1], [4, 5]]), 6) == [3, 2, 1]
