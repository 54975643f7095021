"""Image and video input: file discovery, decoding, resizing and batching."""
