"""End-to-end tasks for any kind of model: train, embed, evaluate, compare and explain."""
