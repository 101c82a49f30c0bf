import pytest

import knnserve
from tests.abstention.support import FIXED_SEARCH, make_loan_table


@pytest.fixture(scope="session")
def trained():
    """A binary model with a default `max_error`, whose costs set the threshold to 0.25."""
    return knnserve.train(
        make_loan_table(3000), "outcome", cost=(3, 1), max_error=0.05, **FIXED_SEARCH
    )


@pytest.fixture(scope="session")
def model_file(trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("abstention") / "loans.joblib"
    trained.save(path)
    return path


@pytest.fixture(scope="session")
def new_rows():
    return make_loan_table(4000, seed=1)
