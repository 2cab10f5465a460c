"""Submitted jobs: what was asked for, and what has become of it."""

from shoal._core.control.records import SavedDeletion, SavedSupervisor
from shoal._core.protocol.messages import (
    ArraySpec,
    FolderState,
    OmittedFiles,
    RunAssignment,
    SubmissionError,
    SubmissionFolder,
    SubmissionOutcome,
    SubmissionProgress,
    SubmissionSpec,
    SubmissionStatus,
)
from shoal._formats import control_2
from shoal._formats.conversion.scheduling import restore_selector, restore_shape, store_selector


def store_submission(spec: SubmissionSpec) -> control_2.SubmittedJob:
    return control_2.SubmittedJob(
        submission_id=spec.submission_id,
        key=spec.key,
        entrypoint=spec.entrypoint,
        command=spec.command,
        submitter_folder=spec.folder,
        runtime_env=spec.environment,
        resources=dict(spec.shape),
        label_selector=store_selector(spec.selector),
        metadata=spec.metadata,
        priority=spec.priority,
        weight=spec.weight,
        quota=dict(spec.quota),
        time_limit_s=spec.time_limit_s,
        max_kept_bytes=spec.max_kept_bytes,
        user=spec.user,
        account=spec.account,
        array=_store_array(spec.array),
        after=spec.after,
        retries=spec.retries,
        gang_size=spec.nodes,
        output=spec.output,
        parent_jobs=list(spec.parent_jobs),
    )


def restore_submission(stored: control_2.SubmittedJob) -> SubmissionSpec:
    return SubmissionSpec(
        submission_id=stored.submission_id,
        key=stored.key,
        entrypoint=stored.entrypoint,
        command=stored.command,
        folder=stored.submitter_folder,
        environment=stored.runtime_env,
        shape=restore_shape(stored.resources),
        selector=restore_selector(stored.label_selector),
        metadata=stored.metadata,
        priority=stored.priority,
        weight=stored.weight,
        quota=restore_shape(stored.quota),
        time_limit_s=stored.time_limit_s,
        max_kept_bytes=stored.max_kept_bytes,
        user=stored.user,
        account=stored.account,
        array=_restore_array(stored.array),
        after=stored.after,
        retries=stored.retries,
        nodes=stored.gang_size,
        output=stored.output,
        parent_jobs=tuple(stored.parent_jobs),
    )


def _store_array(array: ArraySpec | None) -> control_2.JobArray | None:
    if array is None:
        return None
    return control_2.JobArray([list(each) for each in array.ranges], array.throttle)


def _restore_array(stored: control_2.JobArray | None) -> ArraySpec | None:
    if stored is None:
        return None
    return ArraySpec([(start, stop, step) for start, stop, step in stored.ranges], stored.throttle)


def store_progress(progress: SubmissionProgress) -> control_2.SubmittedJobStatus:
    return control_2.SubmittedJobStatus(
        submitted_at=progress.submitted_at,
        supervisor_id=b"",
        node_id=progress.node_id,
        node_ip=progress.node_ip,
        began_at=progress.began_at,
        ended_at=progress.ended_at,
        is_stopping=progress.is_stopping,
        outcome=_store_outcome(progress.outcome),
        first_driver=control_2.FirstDriver(*progress.driver) if progress.driver else None,
        archives=[_store_folder(folder) for folder in progress.folders],
        pending_outcome=_store_outcome(progress.pending_outcome),
        attempts=progress.attempts,
        retries_used=progress.retries_used,
        reruns=progress.reruns,
        stopped_by=progress.stopped_by,
        gang_node_ids=progress.gang_node_ids,
        awaited=progress.awaited,
        failure=_store_outcome(progress.failure),
    )


def restore_progress(stored: control_2.SubmittedJobStatus) -> SubmissionProgress:
    driver = stored.first_driver
    return SubmissionProgress(
        submitted_at=stored.submitted_at,
        node_id=stored.node_id,
        node_ip=stored.node_ip,
        began_at=stored.began_at,
        ended_at=stored.ended_at,
        is_stopping=stored.is_stopping,
        outcome=_restore_outcome(stored.outcome),
        driver=(driver.job_id, driver.pid) if driver else None,
        folders=[_restore_folder(archive) for archive in stored.archives],
        pending_outcome=_restore_outcome(stored.pending_outcome),
        attempts=stored.attempts or int(stored.began_at is not None),  # Format 1 has no count.
        retries_used=stored.retries_used,
        reruns=stored.reruns,
        stopped_by=stored.stopped_by,
        gang_node_ids=stored.gang_node_ids,
        awaited=stored.awaited,
        failure=_restore_outcome(stored.failure),
    )


def store_supervisor(saved: SavedSupervisor) -> control_2.JobSupervisor:
    return control_2.JobSupervisor(
        submission_id=saved.submission_id,
        agent=saved.agent,
        lease=saved.lease,
        last_report=saved.serial,
        runs=[
            control_2.GivenRun(run.index, run.attempt, run.rank, run.peers, run.port)
            for run in saved.runs
        ],
    )


def restore_supervisor(stored: control_2.JobSupervisor) -> SavedSupervisor:
    return SavedSupervisor(
        submission_id=stored.submission_id,
        agent=stored.agent,
        lease=stored.lease,
        serial=stored.last_report,
        runs=[
            RunAssignment(run.index, run.attempt, run.rank, run.peers, run.port)
            for run in stored.runs
        ],
    )


def store_deletion(saved: SavedDeletion) -> control_2.JobDeletion:
    return control_2.JobDeletion(saved.owner, saved.deleted_by, saved.deleted_at)


def restore_deletion(stored: control_2.JobDeletion) -> SavedDeletion:
    return SavedDeletion(stored.owner, stored.deleted_by, stored.deleted_at)


def _store_outcome(outcome: SubmissionOutcome | None) -> control_2.Outcome | None:
    if outcome is None:
        return None
    return control_2.Outcome(
        status=outcome.status.value,
        message=outcome.message,
        error_type=outcome.error_type.value if outcome.error_type else "",
        exit_code=outcome.exit_code,
        is_node_lost=outcome.is_node_lost,
    )


def _restore_outcome(stored: control_2.Outcome | None) -> SubmissionOutcome | None:
    if stored is None:
        return None
    return SubmissionOutcome(
        status=SubmissionStatus(stored.status),
        message=stored.message,
        error_type=SubmissionError(stored.error_type) if stored.error_type else None,
        exit_code=stored.exit_code,
        is_node_lost=stored.is_node_lost,
    )


def _store_folder(folder: SubmissionFolder) -> control_2.Archive:
    return control_2.Archive(
        node_id=folder.node_id,
        upload_digest=folder.upload,
        is_main=folder.is_main,
        state=control_2.ArchiveState[folder.state.name],
        size=folder.size,
        file_count=folder.file_count,
        not_kept=[
            control_2.FilesNotKept(
                reason=files.reason, count=files.count, size=files.size, examples=files.examples
            )
            for files in folder.omissions
        ],
        problem=folder.problem,
        was_in_use=folder.was_in_use,
        unsent_path=folder.unsent_path,
        rerun=folder.rerun,
    )


def _restore_folder(stored: control_2.Archive) -> SubmissionFolder:
    return SubmissionFolder(
        node_id=stored.node_id,
        upload=stored.upload_digest,
        is_main=stored.is_main,
        state=FolderState[stored.state.name],
        size=stored.size,
        file_count=stored.file_count,
        omissions=[
            OmittedFiles(
                reason=files.reason, count=files.count, size=files.size, examples=files.examples
            )
            for files in stored.not_kept
        ],
        problem=stored.problem,
        was_in_use=stored.was_in_use,
        unsent_path=stored.unsent_path,
        rerun=stored.rerun,
    )
