"""The one line by which lists sum an error up."""

import json
import pickle

import pytest

from shoal._core.protocol.error_summaries import summarize_error
from shoal._core.protocol.wrapped_errors import as_actor_death, as_argument_error
from shoal._runtime.serialization.task_errors import pickle_task_error
from shoal.exceptions import ActorDiedError, RayTaskError, TaskCancelledError, WorkerCrashedError


def raised(error):
    return pickle_task_error(error, "f", "")[0]


@pytest.mark.parametrize(
    ("error", "headline"),
    [
        (ValueError("bad shape\nKeyError: not this\n  nor this"), "ValueError: bad shape"),
        (AssertionError("\nArrays differ\nx: 1"), "AssertionError: Arrays differ"),
        (KeyError(), "KeyError"),
        (json.JSONDecodeError("a.b", "", 0), "JSONDecodeError: a.b: line 1 column 1 (char 0)"),
        (SyntaxError("no", ("a.py", 3, 1, "if x: y z\n")), "SyntaxError: no"),
        (ExceptionGroup("both", [OSError(), OSError()]), "ExceptionGroup: both (2 sub-exceptions)"),
        (RayTaskError("inner", "its traceback", OSError("the root")), "OSError: the root"),
    ],
)
def test_the_headline_is_the_class_and_the_first_line_of_what_was_raised(error, headline):
    summary = summarize_error(raised(error))
    assert (summary.headline, summary.exception) == (headline, headline.partition(":")[0])


def test_the_runtimes_wrappers_are_looked_through():
    constructor = summarize_error(as_actor_death(raised(ValueError("a\nb")), "id"))
    assert constructor.headline == "ValueError: a" and constructor.raised_by_constructor
    argument = summarize_error(as_argument_error(pickle.dumps(WorkerCrashedError("Why.")), "f"))
    assert argument.headline == "WorkerCrashedError: Why."


@pytest.mark.parametrize("cause", [TaskCancelledError(), WorkerCrashedError("Why.")])
def test_an_actor_whose_argument_failed_reads_as_it_does_for_its_caller(cause):
    pickled = as_actor_death(pickle.dumps(cause), "id")
    summary = summarize_error(pickled)
    assert summary.text == str(pickle.loads(pickled))
    assert summary.headline.startswith("ActorDiedError: An argument of its constructor")


def test_an_error_with_odd_fields_is_called_unreadable():
    assert "could not be read" in summarize_error(pickle.dumps(ActorDiedError(7))).text
