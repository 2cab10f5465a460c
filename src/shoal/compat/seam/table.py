"""Where each `ray.*` module comes from. `tests/libraries/test_core_names.py` checks this table.

A module is looked for in `ALIASES` and `ASSEMBLED`, by its exact name. Failing that, the longest
entry of `FROM_PACKAGE` or `REFUSED` that is the module or one of its parents decides. A module that
is in none of them cannot be imported.
"""

# The releases of Ray whose libraries have been checked against this table.
SUPPORTED_RELEASES = ("2.61",)

# Modules that are the very same object as one of Shoal's.
ALIASES = {
    "ray.actor": "shoal.actor",
    "ray.autoscaler.sdk": "shoal.autoscaler.sdk",
    "ray.cloudpickle": "shoal.compat.seam.subjects.pickles",
    "ray.cloudpickle.cloudpickle": "cloudpickle.cloudpickle",
    "ray.cloudpickle.cloudpickle_fast": "cloudpickle.cloudpickle_fast",
    "ray.cluster_utils": "shoal.cluster_utils",
    "ray.dag.class_node": "shoal.dag",
    "ray.dag.dag_node": "shoal.dag",
    "ray.dag.function_node": "shoal.dag",
    "ray.dag.input_node": "shoal.dag.input_node",
    "ray.dag.output_node": "shoal.dag.output_node",
    "ray.exceptions": "shoal.exceptions",
    "ray.experimental.state": "shoal.util.state",
    "ray.experimental.state.api": "shoal.util.state.api",
    "ray.experimental.state.common": "shoal.util.state.common",
    "ray.experimental.state.exception": "shoal.util.state.exception",
    "ray.job_config": "shoal.job_config",
    "ray.job_submission": "shoal.job_submission",
    "ray.remote_function": "shoal.remote_function",
    "ray.runtime_context": "shoal.runtime_context",
    "ray.scripts": "shoal._tools.cli.ray",
    "ray.scripts.scripts": "shoal._tools.cli.ray",
    "ray.runtime_env": "shoal.runtime_env",
    "ray.util.accelerators": "shoal.util.accelerators",
    "ray.util.accelerators.accelerators": "shoal.util.accelerators.accelerators",
    "ray.util.actor_pool": "shoal.util.actor_pool",
    "ray.util.check_serialize": "shoal.util.check_serialize",
    "ray.util.executor": "shoal.util.executor",
    "ray.util.helpers": "shoal.util.helpers",
    "ray.util.joblib": "shoal.util.joblib",
    "ray.util.metrics": "shoal.util.metrics",
    "ray.util.multiprocessing": "shoal.util.multiprocessing",
    "ray.util.multiprocessing.pool": "shoal.util.multiprocessing.pool",
    "ray.util.queue": "shoal.util.queue",
    "ray.util.state": "shoal.util.state",
    "ray.util.state.api": "shoal.util.state.api",
    "ray.util.state.common": "shoal.util.state.common",
    "ray.util.state.exception": "shoal.util.state.exception",
}

# As the last source of an assembled module: its other names are those of Ray's file of that name.
REST_FROM_PACKAGE = "the rest from Ray's package"

# Modules whose names come from several sources, which are searched in order. A source without a
# dot is a module of `seam.subjects`. A module with no source is only a parent of others.
ASSEMBLED: dict[str, tuple[str, ...]] = {
    "ray._common": (),
    "ray._common.observability": (),
    "ray._common.usage": (),
    "ray._common.usage.usage_lib": ("usage",),
    "ray._private": (),
    "ray._private.async_compat": ("introspection", REST_FROM_PACKAGE),
    "ray._private.internal_api": ("object_store",),
    "ray._private.log_monitor": ("log_monitor",),
    "ray._private.ray_constants": ("constants", REST_FROM_PACKAGE),
    "ray._private.ray_logging": (REST_FROM_PACKAGE,),
    "ray._private.ray_option_utils": ("introspection",),
    "ray._private.runtime_env": (),
    "ray._private.runtime_env.constants": ("job_config",),
    "ray._private.runtime_env.packaging": (),  # NeMo-RL reloads it, to clear a cache of Ray's.
    "ray._private.services": ("network",),
    "ray._private.state": ("cluster_state",),
    "ray._private.usage": (),
    "ray._private.usage.usage_lib": ("usage",),
    "ray._private.worker": ("worker", "log_monitor"),
    "ray._raylet": (
        "core_types",
        "core_constants",
        "network",
        "authentication",
        "gcs_client",
        "placement",
        "time_series",
    ),
    "ray.autoscaler": (),
    "ray.autoscaler._private": (),
    "ray.cross_language": (),
    "ray.dag": ("shoal.dag",),
    "ray.dashboard": (),
    "ray.dashboard.modules": (),
    "ray.dashboard.modules.dashboard_sdk": ("serve_commands",),
    "ray.dashboard.modules.job": (),
    "ray.dashboard.modules.job.common": ("shoal.job_submission",),
    "ray.dashboard.modules.job.pydantic_models": ("shoal.job_submission",),
    "ray.dashboard.modules.serve": (),
    "ray.dashboard.modules.serve.sdk": ("serve_commands",),
    "ray.experimental": ("shoal.experimental.locations",),
    "ray.experimental.internal_kv": ("shoal.experimental.internal_kv", "gcs_client"),
    "ray.experimental.locations": ("shoal.experimental.locations",),
    "ray.experimental.tqdm_ray": ("progress_bars",),
    "ray.internal": ("object_store",),
    "ray.ray_constants": ("constants", REST_FROM_PACKAGE),
    "ray.state": ("cluster_state",),
    "ray.types": ("core_types",),
    "ray.util": ("shoal.util", "network", "annotations", "log_once"),
    "ray.util.annotations": ("annotations",),
    "ray.util.client": ("ray_client",),
    "ray.util.client.common": ("ray_client",),
    "ray.util.pdb": ("debugger",),
    "ray.util.placement_group": ("shoal.util.placement_group", "placement"),
    "ray.util.rpdb": ("debugger",),
    "ray.util.scheduling_strategies": ("shoal.util.scheduling_strategies", "placement"),
    "ray.util.serialization": ("shoal.util.serialization", "serializers"),
    "ray.worker": ("worker",),
}

# Pure Python that starts no process of Ray's, taken from Ray's package with all its submodules.
FROM_PACKAGE = (
    # The libraries
    "ray.air",
    "ray.data",
    "ray.llm",
    "ray.rllib",
    "ray.serve",
    "ray.train",
    "ray.tune",
    # Their helpers
    "ray._common",
    "ray._private.accelerators",
    "ray._private.arrow_serialization",
    "ray._private.async_utils",
    "ray._private.authentication",
    "ray._private.auto_init_hook",
    "ray._private.client_mode_hook",
    "ray._private.collections_utils",
    "ray._private.custom_types",
    "ray._private.dict",
    "ray._private.event",
    "ray._private.grpc_utils",
    "ray._private.inspect_util",
    "ray._private.label_utils",
    "ray._private.log",
    "ray._private.protobuf_compat",
    "ray._private.ray_logging",
    "ray._private.thirdparty",
    "ray._private.utils",
    "ray._version",
    "ray.autoscaler._private.cli_logger",
    "ray.autoscaler._private.constants",
    "ray.core",
    "ray.dag.base",
    "ray.dag.format_utils",
    "ray.dag.py_obj_scanner",
    "ray.dashboard.modules.metrics",
    "ray.util.collective",
    "ray.util.common",
    "ray.util.dask",
    "ray.util.debug",
    "ray.util.iter",
    "ray.util.iter_metrics",
    "ray.util.serialization_addons",
    "ray.util.timer",
    "ray.util.tpu",
    "ray.util.tracing",
    "ray.widgets",
)

# Modules from the package in which a function is guarded, each with its function of `seam.guards`.
GUARDED = {
    "ray._private.accelerators.tpu": "ask_no_metadata_server",
    "ray.serve._private.client": "refuse_to_deploy_unusable_environments",
    "ray.train._internal.storage": "refuse_to_write_in_shoals_experiments",
    "ray.tune.analysis.experiment_analysis": "refuse_to_read_shoals_experiments",
    "ray.tune.schedulers.hyperband": "start_hyperbands_trials_cold",
    "ray.tune.tuner": "refuse_to_restore_shoals_experiments",
}

# Modules that are left out on purpose, with all their submodules, and why.
REFUSED: dict[str, str] = {
    "ray._common.test_utils": "it inspects Ray's own processes",
    "ray._private.profiling": "its timeline has tasks, and no spans within them",
    "ray._private.test_utils": "it inspects Ray's own processes",
    "ray.autoscaler._private.commands": "Shoal starts clusters with `shoal up`",
    "ray.util.spark": "it starts Ray's processes on a Spark cluster",
}

_NO_LOG_FILES = "workers' output is kept in memory, and not in files"

# Names of assembled modules that are left out on purpose, and why. They can be imported, since
# libraries import much that they never use, but calling one raises `NotImplementedError`.
REFUSED_NAMES: dict[str, str] = {
    "ray._private.log_monitor.LogFileInfo": _NO_LOG_FILES,
    "ray._private.log_monitor.RAY_RUNTIME_ENV_LOG_TO_DRIVER_ENABLED": _NO_LOG_FILES,
    "ray._private.log_monitor.RUNTIME_ENV_SETUP_PATTERN": _NO_LOG_FILES,
    "ray._private.log_monitor.WORKER_LOG_PATTERN": _NO_LOG_FILES,
    "ray._private.ray_logging.stderr_deduplicator": "repeated lines are never dropped",
    "ray._raylet.MessagePackSerializer": "it is for replicas in Java, and Shoal runs only Python",
    "ray.cross_language.java_actor_class": "Shoal runs only Python",
    "ray.experimental.set_target_for_ref": "tensors always travel through the object store",
}

# What `ray.tune` is made of when no supported Ray is installed.
TUNE_WITHOUT_PACKAGE = {
    "ray.air": "shoal.compat.seam.subjects.air",
    "ray.air.config": "shoal.compat.seam.subjects.air",
    "ray.air.session": "shoal.compat.seam.subjects.air",
    "ray.tune": "shoal.tune",
    "ray.tune.analysis": "shoal.tune.analysis",
    "ray.tune.callback": "shoal.tune.callback",
    "ray.tune.error": "shoal.tune.error",
    "ray.tune.execution": "shoal.tune",
    "ray.tune.execution.placement_groups": "shoal.tune._resources",
    "ray.tune.experiment": "shoal.tune.experiment",
    "ray.tune.experiment.trial": "shoal.tune.experiment.trial",
    "ray.tune.logger": "shoal.tune.logger",
    "ray.tune.progress_reporter": "shoal.tune.progress_reporter",
    "ray.tune.registry": "shoal.tune._wrappers",
    "ray.tune.result_grid": "shoal.tune.result_grid",
    "ray.tune.schedulers": "shoal.tune.schedulers",
    "ray.tune.schedulers.async_hyperband": "shoal.tune.schedulers.async_hyperband",
    "ray.tune.schedulers.pbt": "shoal.tune.schedulers.pbt",
    "ray.tune.schedulers.trial_scheduler": "shoal.tune.schedulers.trial_scheduler",
    "ray.tune.search": "shoal.tune.search",
    "ray.tune.search.basic_variant": "shoal.tune.search.basic_variant",
    "ray.tune.search.concurrency_limiter": "shoal.tune.search.searcher",
    "ray.tune.search.optuna": "shoal.tune.search.optuna",
    "ray.tune.search.sample": "shoal.tune.search.sample",
    "ray.tune.search.searcher": "shoal.tune.search.searcher",
    "ray.tune.search.variant_generator": "shoal.compat.seam.subjects.tune_helpers",
    "ray.tune.stopper": "shoal.tune.stopper",
    "ray.tune.trainable": "shoal.tune.trainable",
    "ray.tune.tune_config": "shoal.tune._config",
    "ray.tune.tuner": "shoal.tune.tuner",
    "ray.tune.utils": "shoal.compat.seam.subjects.tune_helpers",
    "ray.tune.utils.util": "shoal.compat.seam.subjects.tune_helpers",
}
