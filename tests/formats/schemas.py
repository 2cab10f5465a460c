"""Describes the wire's messages and the stored records as text, to compare with snapshots.

To write the wire's snapshot for the current PROTOCOL_VERSION:

    python tests/formats/schemas.py
"""

from pathlib import Path

import msgspec
from msgspec import inspect

from shoal._core.protocol import messages
from shoal._core.protocol.messages.utilization import NodeUtilization
from shoal._core.protocol.questions import reply_type
from shoal._formats.control_2 import RECORD_TYPES

WIRE_SNAPSHOT = Path(__file__).with_name("wire-schema.txt")


def wire_schema():
    """Each message's tag, the types of its fields in order, and its reply. Names are left out."""
    lines = [f"protocol {messages.PROTOCOL_VERSION}"]
    described = set()
    for kind in messages.MESSAGE_TYPES:
        line = _describe(inspect.type_info(kind), described)
        if issubclass(kind, messages.Question):
            reply = reply_type(kind)
            line += " -> " + " | ".join(_describe_reply(reply, described))
        lines.append(line)
    # Some structs travel encoded, in a field of bytes.
    embedded = [
        each
        for each in vars(messages).values()
        if isinstance(each, type) and issubclass(each, messages.Part) and each not in described
    ]
    embedded.remove(messages.Part)
    embedded.append(NodeUtilization)
    lines += sorted(f"embedded {_describe(inspect.type_info(each), set())}" for each in embedded)
    return "\n".join(lines) + "\n"


def stored_fields():
    """Each field of the records of control.db, as its path of names and its type."""
    lines = set()

    def visit(info, path):
        match info:
            case inspect.StructType():
                for field in info.fields:
                    visit(field.type, f"{path}.{field.encode_name}")
            case inspect.UnionType():
                for member in info.types:
                    visit(member, path)
            case inspect.ListType():
                visit(info.item_type, f"{path}[]")
            case inspect.EnumType():
                lines.update(f"{path}: {member.value}" for member in info.cls)
            case _:
                lines.add(f"{path}: {_describe(info, set())}")

    for kind, record_type in RECORD_TYPES.items():
        visit(inspect.type_info(record_type), kind)
    return lines


def _describe_reply(reply, described):
    try:
        return [_describe(inspect.type_info(reply), described)]
    except TypeError:  # Msgspec refuses a union with `Refusal`, which travels in its own field.
        return sorted(_describe(inspect.type_info(each), described) for each in reply.__args__)


def _describe(info, described):
    """Also adds each struct within the type to `described`."""

    def each_of(infos):
        return [_describe(each, described) for each in infos]

    match info:
        case inspect.StructType():
            described.add(info.cls)
            fields = each_of(field.type for field in info.fields)
            if not info.array_like:  # Then the names travel too.
                names = [field.encode_name for field in msgspec.structs.fields(info.cls)]
                fields = [f"{name}: {field}" for name, field in zip(names, fields, strict=True)]
            tag = "" if info.tag is None else info.tag
            return f"{tag}({', '.join(fields)})"
        case inspect.TupleType():
            return f"({', '.join(each_of(info.item_types))})"
        case inspect.NamedTupleType():
            return f"({', '.join(each_of(field.type for field in info.fields))})"
        case inspect.UnionType():
            return " | ".join(sorted(each_of(info.types)))
        case inspect.CollectionType():
            return f"[{_describe(info.item_type, described)}]"
        case inspect.DictType():
            key, value = each_of([info.key_type, info.value_type])
            return f"{{{key}: {value}}}"
        case inspect.EnumType():
            return f"enum{sorted(member.value for member in info.cls)}"
        case inspect.LiteralType():
            return f"enum{sorted(info.values)}"
    return type(info).__name__.removesuffix("Type").lower()


if __name__ == "__main__":
    WIRE_SNAPSHOT.write_text(wire_schema())
