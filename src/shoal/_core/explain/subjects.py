"""The names under which tasks, actors, placement groups and jobs appear in explanations."""

from shoal._core.explain.findings import Identity
from shoal._core.protocol.messages import ActorRecord, CommandRecord, TaskInfo
from shoal._core.query.snapshot import Subject


def identify(subject: Subject) -> Identity:
    if isinstance(subject, TaskInfo):
        return Identity("task", subject.task_id.hex(), subject.name)
    if isinstance(subject, ActorRecord):
        name = f"{subject.class_name} {subject.name!r}" if subject.name else subject.class_name
        return Identity("actor", subject.actor_id.hex(), name)
    if isinstance(subject, CommandRecord):
        return Identity("job", subject.submission_id, subject.submission_id)
    spec = subject.spec
    if spec.is_command:
        return Identity("job", spec.name, spec.name)
    return Identity("placement group", spec.group, repr(spec.name) if spec.name else "")
