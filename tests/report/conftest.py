import pytest

from curlora.report.report import Report
from tests.analysis.synthetic import everything


@pytest.fixture(scope="session")
def large_report():
    return Report(everything())
