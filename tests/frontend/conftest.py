import pytest

import tilec


@pytest.fixture(
    params=[
        "interpreter",
        "sim:sm_90",
        *(pytest.param(f"sim:sm_{sm}", marks=pytest.mark.long) for sm in (50, 70, 75, 80, 89)),
    ]
)
def backend(request):
    """The device on which the tests that run kernels run them."""
    with tilec.device(request.param):
        yield
