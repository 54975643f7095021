"""The papers' formulas as plain float64 loops, for the layers and losses to be compared with."""

import numpy as np


def l2_normalize(x):
    return x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + 1e-12)


def compute_residuals(x, kernel, bias, centres):
    """One descriptor's weighted residual to each real cluster."""
    logits = x @ kernel + bias
    assignments = np.exp(logits - logits.max())
    assignments /= assignments.sum()
    return np.array([assignments[k] * (x - centre) for k, centre in enumerate(centres)])


def compute_netvlad(descriptors, kernel, bias, centres, weights=None, normalize_input=True, intra=True):
    descriptors = np.asarray(descriptors, np.float64).reshape(-1, centres.shape[1])
    weights = np.ones(len(descriptors)) if weights is None else np.ravel(weights)
    sums = np.zeros(centres.shape)
    for x, weight in zip(descriptors, weights, strict=True):
        sums += weight * compute_residuals(l2_normalize(x) if normalize_input else x, kernel, bias, centres)
    return l2_normalize((l2_normalize(sums) if intra else sums).ravel())


def get_parameters(layer):
    return layer.kernel.numpy(), layer.bias.numpy() if layer.use_bias else 0, layer.centres.numpy()
