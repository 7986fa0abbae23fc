import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from support import Zoo

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def test_data():
    """The directory of published models and datasets, which cannot be distributed with the project."""
    if "ZOOQUANT_TEST_DATA" not in os.environ:
        pytest.skip("set ZOOQUANT_TEST_DATA to a directory that contains zoo/ and datasets/")
    return Path(os.environ["ZOOQUANT_TEST_DATA"])


@pytest.fixture
def zoo(tmp_path):
    return Zoo(tmp_path)
