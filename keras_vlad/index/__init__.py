"""The descriptor index for place and face retrieval."""
