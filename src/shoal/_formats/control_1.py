"""Migrates the records of control.db from format 1 to format 2.

Format 1 has the same table and kinds of record, but its values are msgpack arrays. Except for a
node, their items are in the order of the fields in `control_2`, and later fields may be missing. An
enum is its position, and resources are a list of pairs. For its pickles, see `pickles_1`.
"""

import enum
import types
import typing
from typing import Any

import msgspec

from shoal._formats import control_2, pickles_1

_CONTROL_SERVICE = "control"
_KINDS_OF_PLAIN_BYTES = ("package", "job log")
# Format 1 says why an actor died only in the text of its error.
_PHRASES_OF_INTENDED_DEATHS = (
    b"references to the actor",
    b"`ray.kill`",
    b"exit_actor()",
    b"sys.exit()",
)


def upgrade_record(kind: str, value: bytes) -> bytes:
    """Raises a `ValueError` if the value is not a record of that kind in format 1."""
    if kind in _KINDS_OF_PLAIN_BYTES:
        return value
    try:
        items = msgspec.msgpack.decode(value)
        record_type = control_2.RECORD_TYPES[kind]
        named = _name_node_fields(items) if kind == "node" else _name_fields(items, record_type)
        record = msgspec.convert(named, record_type)
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"a record of kind {kind!r} is not of format 1: {error!r}") from None
    if isinstance(record, control_2.ActorDeath):
        record.is_intended = any(phrase in record.error for phrase in _PHRASES_OF_INTENDED_DEATHS)
    _upgrade_pickles(record)
    return msgspec.msgpack.encode(record)


def _name_fields(value: Any, wanted: Any) -> Any:
    """Turns arrays into maps and positions into enums, wherever the wanted type has those."""
    if not isinstance(value, list):
        is_enum = isinstance(wanted, enum.EnumType)
        return list(wanted)[value] if is_enum else value
    origin, arguments = typing.get_origin(wanted), typing.get_args(wanted)
    if origin is types.UnionType:
        (structured,) = set(arguments) - {bytes, types.NoneType}
        return _name_fields(value, structured)
    if origin is list:
        return [_name_fields(item, arguments[0]) for item in value]
    if origin is dict:
        return dict(value)
    fields = zip(msgspec.structs.fields(wanted), value, strict=False)
    return {field.name: _name_fields(item, field.type) for field, item in fields}


def _name_node_fields(items: list[Any]) -> dict[str, Any]:
    """Format 1 kept a node's whole report of its load. Format 2 keeps only what lasts."""
    report, details = items[0], items[1]
    total_resources = report[3][0]
    return {
        "node_id": report[0],
        "address": report[1],
        "labels": report[2],
        "resources": total_resources[0],
        "gpu_units": total_resources[1],
        "report_number": report[7],
        "is_guest": _item(report, 8, False),
        "is_draining": _item(report, 9, False),
        "ip": details[0],
        "hostname": details[1],
        "name": details[2],
        "is_head": details[3],
        "versions": _name_fields(_item(details, 4, None), control_2.NodeVersions),
        "cause_of_death": _item(items, 2, ""),
        "has_left": _item(items, 2, "") in ("It was drained.", "It was stopped."),
        "began_at": _item(items, 3, 0.0),
        "ended_at": _item(items, 4, 0.0),
    }


def _item(items: list[Any], index: int, default: object) -> Any:
    return items[index] if index < len(items) else default


def _upgrade_pickles(record: object) -> None:
    match record:
        case control_2.Actor(identity=identity):
            identity.interface = pickles_1.upgrade_interface(identity.interface)
        case control_2.ActorDeath():
            record.error = pickles_1.upgrade_value(record.error)
        case control_2.SubmittedJob():
            record.runtime_env = pickles_1.upgrade_setup_hook(record.runtime_env)
        case control_2.ActorPlacement() if record.program.driver == _CONTROL_SERVICE:
            record.constructor.code = b""  # A job's supervisor, which is an actor no longer.
        case control_2.ActorPlacement(requirements=requirements, constructor=constructor):
            requirements.runtime_env = pickles_1.upgrade_setup_hook(requirements.runtime_env)
            constructor.interface = pickles_1.upgrade_interface(constructor.interface)
            constructor.code = _upgrade_value(constructor.code)
            constructor.arguments = _upgrade_value(constructor.arguments)
            for argument in constructor.resolved_arguments or ():
                argument.value = _upgrade_value(argument.value)


def _upgrade_value(value: bytes | control_2.RichValue) -> bytes | control_2.RichValue:
    if isinstance(value, bytes):
        return pickles_1.upgrade_value(value)
    holders: list[control_2.RichValue | control_2.ReferenceBackup] = [value, *value.backups]
    for holder in holders:
        if isinstance(holder.data, bytes):
            holder.data = pickles_1.upgrade_value(holder.data)
    return value
