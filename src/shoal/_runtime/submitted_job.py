"""The variables by which a submitted job tells its programs that they are part of it."""

import json
import os
import pwd
import sys

from shoal._core.protocol.messages import RunAssignment, Submission, SubmissionSpec, run_name
from shoal._core.scheduling.resources import UNIT
from shoal._runtime.net.node_folder import Site

JOB_VARIABLE = "SHOAL_JOB_ID"
PRIORITY_VARIABLE = "SHOAL_JOB_PRIORITY"
WEIGHT_VARIABLE = "SHOAL_JOB_WEIGHT"
QUOTA_VARIABLE = "SHOAL_JOB_QUOTA"
ACCOUNT_VARIABLE = "SHOAL_JOB_ACCOUNT"
USER_VARIABLE = "SHOAL_JOB_USER"
RUN_VARIABLE = "_SHOAL_JOB_RUN"  # The job's id or, in an array, the run's.
PARENTS_VARIABLE = "_SHOAL_JOB_PARENTS"  # `JobPolicy.parent_jobs`, as JSON.

_CLUSTER_VARIABLE = "_SHOAL_JOB_CLUSTER"
_KEY_VARIABLE = "_SHOAL_JOB_KEY"
_ENVIRONMENT_VARIABLE = "_SHOAL_JOB_RUNTIME_ENV"


def variables_for(spec: SubmissionSpec, run: RunAssignment, site: Site) -> dict[str, str]:
    """All the variables of a job's command. Call it in the process of the job's supervisor."""
    quota = {name: amount / UNIT for name, amount in spec.quota}
    is_gang = run.rank is not None
    # What is None is taken away, since a node that was started within a job has that job's.
    own = {
        PRIORITY_VARIABLE: spec.priority,
        WEIGHT_VARIABLE: spec.weight,
        QUOTA_VARIABLE: json.dumps(quota) if quota else None,
        ACCOUNT_VARIABLE: spec.account or None,
        USER_VARIABLE: spec.user or None,
        PARENTS_VARIABLE: json.dumps(spec.parent_jobs),
        JOB_VARIABLE: spec.submission_id,
        RUN_VARIABLE: run_name(spec.submission_id, run.index),
        "SHOAL_ARRAY_INDEX": run.index,
        "SHOAL_JOB_ATTEMPT": run.attempt,
        "SHOAL_NODE_RANK": run.rank,
        "SHOAL_NUM_NODES": len(run.peers) if is_gang else None,
        "SHOAL_NODE_IPS": ",".join(run.peers) if is_gang else None,
        "SHOAL_ADDRESS": site.folder,  # This very node, if the machine has several.
        "RAY_ADDRESS": site.cluster_address,
        _CLUSTER_VARIABLE: site.cluster_id,
        _KEY_VARIABLE: spec.key,
        _ENVIRONMENT_VARIABLE: spec.environment,
    }
    variables = {**os.environ, **own}
    return {name: str(value) for name, value in variables.items() if value is not None}


def find_submitted_job(site: Site) -> tuple[Submission | None, str]:
    """The job of this cluster that started this program, if any, and its runtime environment."""
    if os.environ.get(_CLUSTER_VARIABLE) != site.cluster_id:
        return None, ""
    submission = Submission(os.environ.get(JOB_VARIABLE, ""), os.environ[_KEY_VARIABLE])
    return submission, os.environ.get(_ENVIRONMENT_VARIABLE, "")


def enclosing_jobs() -> tuple[str, ...]:
    """The ids of the submitted jobs within which this program runs, the outermost first."""
    job = os.environ.get(JOB_VARIABLE)
    return (*json.loads(os.environ.get(PARENTS_VARIABLE, "[]")), job) if job else ()


def current_user() -> str:
    """Who submitted the job that this program is part of, or else who runs the program."""
    for variable in (USER_VARIABLE, "LOGNAME", "USER"):
        if name := os.environ.get(variable):
            return name
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # A container may run as a user who has no name.
        return str(os.getuid())


def default_account() -> str:
    """That of the job that this program is part of, or else the user's name."""
    return os.environ.get(ACCOUNT_VARIABLE) or current_user()


def uncaught_exception_name() -> str | None:
    """The type of the exception that is ending this program. Exit hooks learn of no exit status."""
    trace = getattr(sys, "last_traceback", None)
    # Interactive shells and pytest leave a traceback there too, and carry on.
    if trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1"):
        return type(sys.last_value).__name__
    return None
