import pytest

import knnserve
from tests.drift.support import FIXED_SEARCH, make_customer_table


@pytest.fixture(scope="session")
def model():
    return knnserve.train(make_customer_table(3000), "churn", cost=(3, 1), **FIXED_SEARCH).model


@pytest.fixture
def batch():
    return make_customer_table(500, seed=1)
