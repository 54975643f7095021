from tests.zoo.server import server  # noqa: F401
