"""Recipe training: data splits, mining, feature caching, stages and checkpoints."""
