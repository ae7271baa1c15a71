import pytest

from poptorch import _logging


@pytest.fixture(autouse=True)
def warnings_not_yet_given():
    _logging._already_said.clear()
