from tests.nn.conftest import _reference  # noqa: F401
