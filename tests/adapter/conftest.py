import warnings

import pytest


@pytest.fixture(autouse=True)
def our_warnings_are_errors():
    """So every test also shows that the adapter does not cry wolf."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module=r"curlora\.adapter")
        warnings.filterwarnings("error", message=".*(missing|unexpected) adapter keys")
        yield
