"""What the requests of Ray's job API mean, in terms of Shoal's own job client."""

import inspect
import re
import secrets
from collections.abc import Iterator
from typing import Any

import msgspec

from shoal._core.ids import JOB_ID_SIZE
from shoal._core.protocol.messages import RefusalReason
from shoal._core.protocol.questions import Ask
from shoal._state.reader import Row, StateReader
from shoal._support.spelling import unknown
from shoal._tools.dashboard.job_api.packages import Packages
from shoal.job_submission import JobStatus, JobSubmissionClient, JobType
from shoal.job_submission._head import JobError
from shoal.job_submission._logs import Printed
from shoal.util.state._jobs import job_rows

# Ray's fields, and Shoal's further ones.
_FIELDS = list(inspect.signature(JobSubmissionClient.submit_job).parameters)[1:]
_DRIVER_ID = re.compile(f"[0-9a-f]{{{2 * JOB_ID_SIZE}}}")


class Jobs:
    """Ray's API knows no users, so a request may stop or delete any job."""

    def __init__(self, client: JobSubmissionClient, ask: Ask, packages: Packages) -> None:
        self._client = client
        self._ask = ask
        self._packages = packages

    def submit(self, body: bytes) -> Row:
        fields = _read_fields(body)
        if "runtime_env" in fields:
            fields["runtime_env"] = self._read_runtime_env(fields["runtime_env"])
        if not (fields.get("submission_id") or fields.get("job_id")):
            fields["submission_id"] = f"raysubmit_{secrets.token_hex(8)}"
        submission_id = self._client.submit_job(**fields)
        return {"job_id": submission_id, "submission_id": submission_id}

    def describe_all(self) -> list[Row]:
        return [_for_ray(row) for row in reversed(job_rows(StateReader(self._ask)))]

    def describe(self, job_id: str) -> Row:
        """As in Ray, the id is a submission's, or that of a program that has called `init`."""
        try:
            return self._client.get_job_info(job_id).model_dump()
        except JobError as error:
            if error.reason is RefusalReason.NO_SUCH_JOB and _DRIVER_ID.fullmatch(job_id):
                for row in self.describe_all():
                    if row["job_id"] == job_id:
                        return row
            raise

    def stop(self, job_id: str) -> Row:
        return {"stopped": self._client.stop_job(self._submission_id(job_id), force=True)}

    def delete(self, job_id: str) -> Row:
        return {"deleted": self._client.delete_job(self._submission_id(job_id), force=True)}

    def logs(self, job_id: str) -> Row:
        return {"logs": self._client.get_job_logs(self._submission_id(job_id))}

    def follow(self, job_id: str) -> Iterator[Printed]:
        """It yields at least once a second, until the job has ended."""
        return self._client._read_log(self._submission_id(job_id), follows=True)

    def _submission_id(self, job_id: str) -> str:
        job = self.describe(job_id)
        if job["type"] is not JobType.SUBMISSION:
            raise ValueError(
                f"{job_id} is a program that connected by itself, not a submitted job."
            )
        return str(job["submission_id"])

    def _read_runtime_env(self, given: object) -> object:
        """The job client checks the rest."""
        if not isinstance(given, dict):
            return given
        fields = dict(given)
        # Ray's client adds these by itself.
        fields.pop("_ray_commit", None)
        if isinstance(config := fields.get("config"), dict) and not config.get("log_files"):
            config.pop("log_files", None)
        if isinstance(working_dir := fields.get("working_dir"), str):
            fields["working_dir"] = self._read_uri("working_dir", working_dir)
        if isinstance(modules := fields.get("py_modules"), list):
            fields["py_modules"] = [self._read_uri("py_modules", each) for each in modules]
        return fields

    def _read_uri(self, field: str, uri: object) -> str:
        """A path would be read on the head, which is not where the sender has it."""
        if not isinstance(uri, str) or "://" not in uri:
            raise ValueError(
                f"Over HTTP, runtime_env[{field!r}] takes a URI, not {uri!r:.200}: gcs://NAME for "
                "an upload, an archive's https:// URL, or local:///PATH for a folder on each node."
            )
        return self._packages.cluster_uri(uri)


def _read_fields(body: bytes) -> dict[str, Any]:
    try:
        given = msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"The request's body must be a JSON object. {error}") from None
    fields = {name: value for name, value in given.items() if value is not None}
    for name in fields:
        if name not in _FIELDS:
            raise ValueError(unknown("field", name[:200], _FIELDS))
    if "entrypoint" not in fields:
        raise ValueError("The request needs an 'entrypoint', the command to run.")
    if fields.get("submission_id") == "":  # Go's clients send this for none.
        del fields["submission_id"]
    return fields


def _for_ray(row: Row) -> Row:
    """Ray's clients know no ENDED. Ray calls such a driver SUCCEEDED, and the message says more."""
    if row["status"] is JobStatus.ENDED:
        return row | {"status": JobStatus.SUCCEEDED}
    return row
