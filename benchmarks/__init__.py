"""Speed and accuracy against peer implementations. Run each as `python -m benchmarks.NAME`."""
