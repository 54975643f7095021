"""The evaluation protocols of `workflows.evaluate`, and the contents of their reports."""
