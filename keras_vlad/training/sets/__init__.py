"""Training set models: sampling and stages."""
