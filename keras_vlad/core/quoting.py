"""Names in line-based output."""

import json


def quote_name(name: str) -> str:
    """Returns `name`, or its JSON string literal if it has a line separator or starts with a double quote."""
    return json.dumps(name) if name.startswith('"') or "".join(name.splitlines()) != name else name
