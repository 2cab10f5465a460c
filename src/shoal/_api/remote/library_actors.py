"""The actor classes of libraries that are treated unlike others."""

# The libraries' actors that only keep books. One that runs a user's code is never internal.
_INTERNAL_CLASSES = {
    # Shoal's
    "Mailbox",
    "_QueueActor",
    # Ray Data's
    "_StatsActor",
    "_StatsSummaryActor",
    "_MemActor",
    "_BlockPretcher",
    "_AutoscalingCoordinatorActor",
    "AutoscalingRequester",
    "ActorLocationTracker",
    # Ray Train's
    "TrainStateActor",
    "SynchronizationActor",
    "PlacementGroupCleaner",
    # Ray Serve's
    "ServeController",
    "ProxyActor",
}


def is_internal(cls: type) -> bool:
    """Whether lists and pages hide its actors."""
    return cls.__name__ in _INTERNAL_CLASSES and cls.__module__.startswith(("shoal.", "ray."))


def is_helper(cls: type) -> bool:
    """Whether a detached actor of this class runs no user's code."""
    return cls.__module__.startswith(("ray.data.", "ray.train."))


def must_announce_restarts(cls: type) -> bool:
    """RLlib restores a restarted runner's weights only after a call to it has failed.

    A warm worker can be back before the next call, and would then sample with random weights.
    RLlib's other actors have nothing to restore, and a failed call to one ends the training.
    """
    return any(
        base.__name__ in ("EnvRunner", "Runner") and base.__module__.startswith("ray.rllib.")
        for base in cls.__mro__
    )
