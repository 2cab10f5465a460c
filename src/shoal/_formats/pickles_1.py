"""Upgrades the pickles of format 1, which name Shoal's private modules as they were then.

The head cannot load a stored pickle: it lacks the program's modules, and must not run its code. So
the pickle is copied instruction by instruction, and each reference to an old path is replaced with
a public path or an entry point. Pickles within it are upgraded in the same way.
"""

import base64
import binascii
import pickle
import pickletools
import re
import struct
from typing import Any

import msgspec

from shoal._support.pickle_names import ENTRY_POINTS, entry_point, exporters, is_private

# The entry point for each private name, by its module under `shoal`. These keys are history: they
# must stay as they are when the code moves. Public names are looked up in the public modules.
_ENTRY_POINT_OF = {
    ("api", "actors", "_Definition"): "ActorDefinition",
    ("api", "functions", "_Definition"): "FunctionDefinition",
    ("api", "functions", "_InterceptedFunction"): "InterceptedFunction",
    ("api", "graphs", "OneResultNode"): "OneResultNode",
    ("api", "graphs", "_UnboundMethod"): "UnboundMethod",
    ("api", "handles", "MethodSpec"): "MethodSpec",
    ("api", "handles", "_InterceptedMethod"): "InterceptedMethod",
    ("api", "handles", "_Target"): "ActorTarget",
    ("api", "refs", "make_ref"): "make_object_ref",
    ("api", "signatures", "Signature"): "Signature",
    ("api", "templates", "Template"): "ArgumentTemplate",
    ("exceptions", "_revive"): "restore_error",
    ("exceptions", "_revive_task_error"): "restore_task_error",
    ("exceptions", "_unpickle_cause"): "unpickle_cause",
    ("ids", "TaskID"): "TaskID",
    ("listing", "members", "actor_rows"): "StateQuery1",
    ("listing", "members", "group_rows"): "StateQuery1",
    ("listing", "members", "job_rows"): "StateQuery1",
    ("listing", "members", "node_rows"): "StateQuery1",
    ("listing", "members", "worker_rows"): "StateQuery1",
    ("listing", "objects", "Objects"): "StateQuery1",
    ("listing", "tasks", "task_rows"): "StateQuery1",
    ("observe", "explanation", "Explanation"): "Explanation",
    ("observe", "explanation", "NodeVerdict"): "NodeVerdict",
    ("owner", "records", "find_record"): "find_object",
    ("scheduling", "labels", "Constraint"): "LabelConstraint",
    ("store", "classes", "_find_class"): "find_class",
    ("store", "classes", "_load"): "load_class",
    ("store", "classes", "_load_classes"): "load_classes",
    ("store", "classes", "_set_state"): "set_class_state",
    ("store", "classes", "_set_state_in_script"): "set_state_in_script",
    ("store", "failures", "_actor_death"): "actor_death",
    ("store", "failures", "_argument_error"): "argument_error",
    ("store", "failures", "_interruption"): "interruption",
    ("store", "failures", "_rebuild"): "rebuild_exception",
    ("store", "import_path", "_add_folders"): "add_import_folders",
    ("store", "serialization", "_call"): "apply_deserializer",
    ("store", "serialization", "_make_cached_function"): "make_cached_function",
    ("util", "actor_pool", "_Call"): "ActorPoolCall",
    ("util", "queue", "_QueueActor"): "QueueActor",
    ("util", "state", "_query", "Table"): "StateQuery1",
    ("util", "state", "_query", "looking"): "pass_arguments_1",
    ("util", "state", "api", "_Getter"): "StateQuery1",
    ("util", "state", "api", "_Getter.__call__"): "StateQuery1.get",
    ("util", "state", "api", "_Lister"): "StateQuery1",
    ("util", "state", "api", "_Lister.__call__"): "StateQuery1.list",
}

_IMPORT_MODULE = ("cloudpickle.cloudpickle", "subimport")
_SETUP_HOOK = re.compile(r"(?<=pickled:)[A-Za-z0-9+/]+=*")  # In a runtime environment.
_ACTOR_INTERFACE_MARK = b"\x97"  # A msgpack array of seven.
_BUFFERS_MARK = b"B"
_BUFFER_ALIGNMENT = 64


def upgrade_value(data: bytes) -> bytes:
    """Upgrades a serialized value: a pickle, or a pickle followed by its out-of-band buffers."""
    if not data.startswith(_BUFFERS_MARK):
        return upgrade_pickle(data)
    (buffer_count,) = struct.unpack_from("<I", data, 1)
    header = struct.Struct(f"<cI{buffer_count + 1}Q")
    _, _, pickle_size, *buffer_sizes = header.unpack_from(data)
    start = _aligned(header.size)
    pickled = upgrade_pickle(data[start : start + pickle_size])
    new_header = header.pack(_BUFFERS_MARK, buffer_count, len(pickled), *buffer_sizes)
    buffers = data[_aligned(start + pickle_size) :]
    return _padded(new_header) + _padded(pickled) + buffers


def upgrade_pickle(data: bytes) -> bytes:
    """Returns the same bytes if they name no old path, or are not exactly one pickle."""
    if not data.startswith(pickle.PROTO) or (b"shoal" not in data and b"pickled:" not in data):
        return data
    try:
        return _Rewriter(data).rewrite()
    except ValueError:
        return data


def upgrade_interface(data: bytes) -> bytes:
    """Upgrades the pickles in an actor's encoded interface: decorators, and errors to retry."""
    if not data.startswith(_ACTOR_INTERFACE_MARK) or b"shoal" not in data:
        return data
    try:
        interface = msgspec.msgpack.decode(data)
    except ValueError:
        return data
    upgraded = _upgrade_within(interface)
    return data if upgraded == interface else msgspec.msgpack.encode(upgraded)


def upgrade_setup_hook(text: str) -> str:
    """Upgrades the pickled `worker_process_setup_hook` in a runtime environment's text."""

    def upgrade(match: re.Match[str]) -> str:
        try:
            pickled = base64.b64decode(match[0])
        except binascii.Error:
            return match[0]
        upgraded = upgrade_pickle(pickled)
        return match[0] if upgraded == pickled else base64.b64encode(upgraded).decode()

    return _SETUP_HOOK.sub(upgrade, text)


def current_path(module: str, qualified_name: str) -> tuple[str, str]:
    """Where to find what a pickle of format 1 calls by this module and name."""
    package, *path = module.split(".")
    if package != "shoal":
        return module, qualified_name
    if new_name := _ENTRY_POINT_OF.get((*path, qualified_name)):
        return ENTRY_POINTS, new_name
    name, dot, member = qualified_name.partition(".")
    if new_name := _ENTRY_POINT_OF.get((*path, name)):
        return ENTRY_POINTS, new_name + dot + member
    if is_private(module):
        module = next(exporters(module, name), module)
    return module, qualified_name


@entry_point("load_class")
def _load_class(tracking_id: str, version: bytes, pickled: bytes) -> type:
    """Format 1 put each of a script's classes in a pickle of its own. Upgraded pickles still do."""
    cls: type = pickle.loads(pickled)
    return cls


class _Rewriter:
    """Copies one pickle, following just enough of its stack and memo to know what it imports."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._output = bytearray()
        self._has_changed = False
        # What the last two instructions pushed: a string, an imported path, or None for all else.
        self._below: Any = None
        self._top: Any = None
        self._memo: dict[int, Any] = {}

    def rewrite(self) -> bytes:
        start = 0
        previous = None
        for opcode, argument, position in pickletools.genops(self._data):
            assert position is not None
            if previous is not None:
                self._copy(*previous, self._data[start:position])
            previous = (opcode.name, argument)
            start = position
        if not self._has_changed or self._data[start:] != pickle.STOP:
            return self._data
        return bytes(self._output + pickle.STOP)

    def _copy(self, opcode: str, argument: Any, instruction: bytes) -> None:
        if opcode == "FRAME":  # Frames are optional, and their lengths would now be wrong.
            return
        self._output += instruction
        if opcode == "MEMOIZE":
            self._memo[len(self._memo)] = self._top
        elif opcode.endswith("PUT"):
            self._memo[argument] = self._top
        elif opcode.endswith("GET"):
            self._push(self._memo.get(argument))
        elif opcode == "GLOBAL":
            module, _, name = argument.partition(" ")
            self._import(module, name, instruction, operands=0)
        elif opcode == "STACK_GLOBAL" and type(self._below) is type(self._top) is str:
            self._import(self._below, self._top, instruction, operands=2)
        elif opcode == "TUPLE1" and self._imports_private_module():
            # Cloudpickle lists the modules that a function might reach from `shoal`, going by the
            # names in its code. They are only imported, so any module will do. The one private
            # module that stored code really uses is served by `state_functions_1`.
            self._replace(instruction, pickle.POP + _push_text(ENTRY_POINTS) + pickle.TUPLE1)
            self._push(None)
        elif "UNICODE" in opcode:
            if (upgraded_text := upgrade_setup_hook(argument)) != argument:
                self._replace(instruction, _push_text(upgraded_text))
            self._push(argument)
        elif "BINBYTES" in opcode:
            if (upgraded := upgrade_interface(upgrade_pickle(argument))) != argument:
                self._replace(instruction, pickle.BINBYTES8 + _with_length(upgraded))
            self._push(None)
        else:
            self._push(None)

    def _import(self, module: str, name: str, instruction: bytes, operands: int) -> None:
        path = current_path(module, name)
        if path != (module, name):
            new_operands = b"".join(map(_push_text, path))
            self._replace(instruction, pickle.POP * operands + new_operands + pickle.STACK_GLOBAL)
        self._push(path)

    def _imports_private_module(self) -> bool:
        return self._below == _IMPORT_MODULE and type(self._top) is str and is_private(self._top)

    def _push(self, value: object) -> None:
        self._below, self._top = self._top, value

    def _replace(self, instruction: bytes, replacement: bytes) -> None:
        self._output[-len(instruction) :] = replacement
        self._has_changed = True


def _upgrade_within(value: Any) -> Any:
    if isinstance(value, list):
        return [_upgrade_within(item) for item in value]
    if isinstance(value, dict):
        return {key: _upgrade_within(item) for key, item in value.items()}
    return upgrade_pickle(value) if isinstance(value, bytes) else value


def _push_text(text: str) -> bytes:
    return pickle.BINUNICODE8 + _with_length(text.encode(errors="surrogatepass"))


def _with_length(data: bytes) -> bytes:
    return len(data).to_bytes(8, "little") + data


def _aligned(offset: int) -> int:
    return offset + -offset % _BUFFER_ALIGNMENT


def _padded(data: bytes) -> bytes:
    return data.ljust(_aligned(len(data)), b"\0")
