"""The one private module that stored pickles name. Never move it, or remove or change a name.

Each name stands for a class or function that is marked with `@entry_point` where it is defined, and
that is free to move or be renamed. Only `pickle` imports this module, so it may import from every
layer. It does that on demand, so that loading an error does not import the whole API.
"""


def __getattr__(name: str) -> object:
    found: object
    match name:
        case "find":
            from shoal._support.pickle_names import find as found

        # Values
        case "add_import_folders":
            from shoal._runtime.serialization.import_path import _add_folders as found
        case "apply_deserializer":
            from shoal._runtime.serialization.pickling import _apply_deserializer as found
        case "make_cached_function":
            from shoal._runtime.serialization.pickling import _make_cached_function as found
        case "load_tensor_table":
            from shoal._runtime.serialization.tensors.table import _load_table as found
        case "rebuild_tensor":
            from shoal._runtime.serialization.tensors.table import _rebuild_tensor as found
        case "find_class":
            from shoal._runtime.serialization.classes import _find_class as found
        case "load_classes":
            from shoal._runtime.serialization.classes import _load_classes as found
        case "set_class_state":
            from shoal._runtime.serialization.classes import _set_state as found
        case "set_state_in_script":
            from shoal._runtime.serialization.classes import _set_state_in_script as found

        # Errors
        case "restore_error":
            from shoal.exceptions import _revive as found
        case "restore_task_error":
            from shoal.exceptions import _revive_task_error as found
        case "unpickle_cause":
            from shoal.exceptions import _unpickle_cause as found
        case "rebuild_exception":
            from shoal._runtime.serialization.task_errors import _rebuild_exception as found
        case "argument_error":
            from shoal._core.protocol.wrapped_errors import _load_argument_error as found
        case "actor_death":
            from shoal._core.protocol.wrapped_errors import _load_actor_death as found
        case "interruption":
            from shoal._core.protocol.wrapped_errors import _load_interruption as found
        case "TaskID":
            from shoal._core.protocol.public_ids import TaskID as found
        case "Explanation":
            from shoal._core.explain.explanation import Explanation as found
        case "NodeVerdict":
            from shoal._core.explain.explanation import NodeVerdict as found

        # References and handles
        case "find_object":
            from shoal._core.owner.records import find_record as found
        case "make_object_ref":
            from shoal._api.objects.refs import make_ref as found
        case "ActorTarget":
            from shoal._api.remote.handles import _HandleTarget as found
        case "InterceptedMethod":
            from shoal._api.remote.handles import _InterceptedMethod as found

        # Remote functions and actor classes
        case "FunctionDefinition":
            from shoal._api.remote.functions import _FunctionDefinition as found
        case "InterceptedFunction":
            from shoal._api.remote.functions import _InterceptedFunction as found
        case "ActorDefinition":
            from shoal._api.remote.actors import _ActorDefinition as found
        case "MethodSpec":
            from shoal._api.remote.handles import MethodSpec as found
        case "Signature":
            from shoal._api.remote.signatures import Signature as found
        case "LabelConstraint":
            from shoal._core.scheduling.labels import Constraint as found

        # Graphs of calls
        case "OneResultNode":
            from shoal._api.dag.nodes import OneResultNode as found
        case "UnboundMethod":
            from shoal._api.dag.nodes import _UnboundMethod as found
        case "ArgumentTemplate":
            from shoal._api.dag.templates import ArgumentTemplate as found

        # Shoal's own actors, and the utilities
        case "QueueActor":
            from shoal.util.queue import _QueueActor as found
        case "ActorPoolCall":
            from shoal.util.actor_pool import _Call as found

        # Only in pickles that were upgraded from format 1
        case "load_class":
            from shoal._formats.pickles_1 import _load_class as found
        case "StateQuery1":
            from shoal._formats.state_functions_1 import StateQuery as found
        case "pass_arguments_1":
            from shoal._formats.state_functions_1 import pass_arguments as found
        case "SUMMARIES":
            from shoal._formats.state_functions_1 import SUMMARY_FUNCTIONS as found

        case _:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return found
