import pytest

from tests.evaluation.tasks.files import write_tasks


@pytest.fixture(scope="session")
def task_files(tmp_path_factory):
    pytest.importorskip("lm_eval")
    return write_tasks(tmp_path_factory.mktemp("tasks"))
