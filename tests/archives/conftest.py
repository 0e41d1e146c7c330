import pytest

import einquery
from support.servers import clear, start


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It may read any test's folder, and the sample files."""
    iris_sample_data = pytest.importorskip("iris_sample_data")
    with start(read_dirs=[tmp_path_factory.getbasetemp(), iris_sample_data.path]) as running:
        yield running


@pytest.fixture
def db(server):
    with einquery.connect(server.flight_url, progress=False) as client:
        yield client
    clear(server)
