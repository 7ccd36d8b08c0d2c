import functools
import itertools
import signal
from unittest import mock

import pytest

from benchmarks.kills import stored_tensors
from tests.checkpoint.disturbances import signal_during
from tests.helpers import curve
from tests.jobs import assert_identical, attempt, finish, refusal, tensors_at
from torchtitan.checkpoint.claim import claimed
from torchtitan.checkpoint.survey import survey
from torchtitan.errors import RunError
from torchtitan.storage.folders import open_folder

pytestmark = pytest.mark.server
moto = pytest.importorskip("moto.server")
pytest.importorskip("s3fs")


@pytest.mark.slow
def test_a_job_saves_resumes_and_survives_damage_in_s3(s3, calm, tmp_path):
    job = {"checkpoint__folder": "s3://bucket/run", "lr_scheduler__total_steps": 6}
    finish(tmp_path / "first", **job, steps=5, checkpoint__async_mode="async_with_pinned_mem")
    assert [each.step for each in survey("s3://bucket/run", check=True) if not each.damage] == [2, 4, 5]

    # Step 5 is cut, and a later save has every file but was never published.
    s3.copy("bucket/run/step-4/", "bucket/run/step-9/", recursive=True)
    s3.pipe_file("bucket/run/step-9/.unfinished", b"")
    s3.pipe_file("bucket/run/step-5/__0_0.distcp", s3.cat_file("bucket/run/step-5/__0_0.distcp")[:-1])
    log = finish(tmp_path / "second", **job, checkpoint__keep_latest_k=2)
    assert "s3://bucket/run/step-5/__0_0.distcp has" in log
    assert s3.ls("bucket/run") == [f"bucket/run/{name}" for name in ("step-4", "step-5.damaged", "step-6")]
    assert curve(tmp_path / "second") == curve(calm)[4:]
    assert_identical(stored_tensors("s3://bucket/run/step-6"), tensors_at(calm, 6))

    finish(tmp_path / "third", **job, steps=7, shard=2, checkpoint__async_mode="async")
    (found,) = survey("s3://bucket/run/step-7", check=True)
    assert found.verified and not found.damage


@pytest.mark.slow
def test_one_job_at_a_time_saves_in_s3_and_removes_no_users_file(s3, tmp_path):
    job = {"checkpoint__folder": "s3://bucket/shared", "checkpoint__keep_latest_k": 1}
    with pytest.raises(RunError, match="died"):
        attempt(tmp_path / "killed", functools.partial(signal_during, 3, signal.SIGKILL), **job)
    s3.pipe_file("bucket/shared/step-2/notes/mine.txt", b"keep")
    s3.pipe_file("bucket/shared/step-4/.unfinished", b"")
    with claimed(open_folder("s3://bucket/shared")):
        before = s3.find("bucket/shared")
        assert "in use by a running job" in refusal(tmp_path / "second", **job)
        assert s3.find("bucket/shared") == before

    assert "Resuming from" in finish(tmp_path / "killed", **job)
    finish(tmp_path / "unset", **job, checkpoint__enable=None, steps=1)
    assert s3.ls("bucket/shared") == [f"bucket/shared/{name}" for name in ("last-1", "step-2", "step-6")]
    assert s3.find("bucket/shared/step-2") == ["bucket/shared/step-2/notes/mine.txt"]
    assert [each.step for each in survey(str(tmp_path / "unset"), check=True) if not each.damage] == [6, 1]


@pytest.mark.slow
def test_a_missing_bucket_and_an_unknown_store_are_wrong_input(s3, tmp_path):
    assert "s3://absent/run" in refusal(tmp_path, checkpoint__folder="s3://absent/run")
    assert "nosuch://" in refusal(tmp_path, checkpoint__folder="nosuch://bucket/run")


@pytest.mark.slow
def test_an_outage_of_s3_at_any_request_of_a_resume_gives_status_1_and_moves_nothing(s3, tmp_path):
    job = {"checkpoint__folder": "s3://bucket/outage", "steps": 2}
    finish(tmp_path, **job)
    before, answer = s3.find("bucket/outage/step-2"), moto.DomainDispatcherApplication.__call__

    def failing_after(good):
        requests = itertools.count()

        def serve(application, request, respond):
            if next(requests) < good:
                return answer(application, request, respond)
            respond("503 Service Unavailable", [("Content-Length", "0")])
            return []

        return mock.patch.object(moto.DomainDispatcherApplication, "__call__", serve)

    for good in itertools.count():
        with failing_after(good), mock.patch.dict("os.environ", AWS_MAX_ATTEMPTS="1"):
            ran = attempt(tmp_path, **job)
        assert s3.find("bucket/outage/step-2") == before and "damaged" not in ran.log
        if ran.status == 0:
            break
        assert ran.status == 1 and "s3://bucket/outage" in ran.error
    assert good > 10 and "Resuming from" in ran.log
