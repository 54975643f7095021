"""K-means, PCA whitening and nearest-neighbor search, shared by the deep and the classic models."""
