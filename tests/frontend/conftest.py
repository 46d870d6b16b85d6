import pytest

import tilec


@pytest.fixture
def backend():
    """The device on which the tests that run kernels run them."""
    with tilec.device("interpreter"):
        yield
