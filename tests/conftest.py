import os
import signal

import pytest

import knnserve
from tests.support import make_mixed_table, make_regression_table, make_sales_table, start_server

# These signals are ignored under nohup or in a background job, and servers would inherit that.
for number in signal.SIGHUP, signal.SIGINT:
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture
def default_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


def _save_model(trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.joblib"
    trained.save(path)
    return path


@pytest.fixture(scope="session")
def wine_file(tmp_path_factory):
    return _save_model(knnserve.train(), tmp_path_factory)


@pytest.fixture(scope="session")
def mixed_file(tmp_path_factory):
    trained = knnserve.train(make_mixed_table(), target="kind", categorical=["grade"])
    return _save_model(trained, tmp_path_factory)


@pytest.fixture(scope="session")
def regression_file(tmp_path_factory):
    return _save_model(knnserve.train(make_regression_table(), target="price"), tmp_path_factory)


@pytest.fixture(scope="session")
def sales_file(tmp_path_factory):
    metadata_columns = ["agent", "sold", "fee"]
    roles = {"id": "key", "drop": metadata_columns, "show": metadata_columns}
    return _save_model(
        knnserve.train(make_sales_table(), "price", search="quick", **roles), tmp_path_factory
    )


@pytest.fixture(scope="session")
def wine_server(wine_file):
    with start_server(wine_file) as server:
        yield server


@pytest.fixture(scope="session")
def mixed_server(mixed_file):
    with start_server(mixed_file) as server:
        yield server


@pytest.fixture(scope="session")
def regression_server(regression_file):
    with start_server(regression_file) as server:
        yield server


@pytest.fixture(scope="session")
def postgres_server():
    from tests.postgres_support import find_postgres_directory, start_postgres

    if not find_postgres_directory():
        pytest.skip("PostgreSQL is not installed")
    with start_postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def store_url(request, tmp_path):
    """The URL of an empty row store, once for each database."""
    if request.param == "sqlite":
        return str(tmp_path / "rows.db")
    return request.getfixturevalue("postgres_server").create_database()
