"""What orcalike needs from the installed Ray and Spark, beyond what pip can check."""

import functools

from packaging.version import Version

from orcalike.cluster import spark
from orcalike.errors import ClusterError, warn
from orcalike.utils.private_names import check_private_names

SPARK_VERSIONS = ">=3.5,<4.4"  # the tested ones; a later one is given a try

_RAY = {
    "ray._common.network_utils": "build_address parse_address",
    "ray._common.utils": "get_system_memory",
    "ray._private.authentication.authentication_utils": "is_token_auth_enabled",
    "ray._private.parameter": "RayParams",
    "ray._private.ray_constants": "ENABLE_RAY_CLUSTER",
    "ray._private.serialization:SerializationContext": "set_in_band_serialization",
    "ray._private.services": "get_webui_url_from_internal_kv",
    "ray._private.state": "actors",
    "ray._private.state:GlobalState": "get_draining_nodes",
    "ray._private.utils": "get_num_cpus",
    "ray._private.worker": "_global_node get_dashboard_url global_worker print_worker_logs",
    "ray._private.worker:Worker": (
        "get_serialization_context load_code_from_local set_load_code_from_local"
    ),
    "ray._raylet:Config": "initialize",
    "ray.actor:ActorHandle": "_actor_id",
    "ray.cloudpickle.cloudpickle": "_DYNAMIC_CLASS_TRACKER_BY_ID _extract_code_globals",
}
# These take seconds to import, so the process that needs them checks them.
_RAY_LIBRARIES = {
    "ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator": (
        "get_or_create_autoscaling_coordinator"
    ),
    "ray.data:Dataset": "iter_internal_ref_bundles",
    "ray.train.backend:Backend": "has_replica_groups",
    "ray.train.v2._internal.execution.callback:ControllerCallback": "after_controller_start",
    "ray.train.v2._internal.execution.worker_group.worker_group": "placement_group",
    "ray.train.v2._internal.execution.worker_group.worker_group:WorkerGroup": (
        "get_replica_groups replace_replica_group"
    ),
    "ray.train.v2.api.data_parallel_trainer:DataParallelTrainer": "_create_default_callbacks",
}
_RAY_ON_SPARK = {
    "ray._private.authentication.authentication_token_setup": "ensure_token_if_auth_enabled",
    "ray._raylet:AuthenticationTokenLoader": "get_raw_token",
    "ray.util.spark.cluster_init": (
        "_active_ray_cluster _active_ray_cluster_rwlock _create_hook_entry get_spark_session "
        "AutoscalingCluster"
    ),
    "ray.autoscaler._private.spark.spark_job_server": (
        "SparkJobServerRequestHandler _start_spark_job_server"
    ),
    "ray.util.spark.cluster_init:RayClusterOnSpark": "head_proc",
    "ray.util.spark.start_hook_base:RayOnSparkStartHook": "custom_environment_variables",
    "ray.util.spark.utils": "sys",
}

check_ray = functools.partial(check_private_names, _RAY, ClusterError)
check_ray_libraries = functools.partial(check_private_names, _RAY_LIBRARIES, ClusterError)
check_ray_on_spark = functools.partial(check_private_names, _RAY_ON_SPARK, ClusterError)


def check_spark() -> None:
    """The slim package leaves Spark to the platform, so pip has not seen its version."""
    if (version := spark.installed_version()) is not None and version.release < (3, 5):
        raise ClusterError(f"orcalike needs Spark 3.5 or later, and this is {version}. Upgrade it.")
    if (harm := harm_of_pandas()) is not None:
        warn(harm)


def harm_of_pandas() -> str | None:
    import pandas

    version = spark.installed_version()
    if version is None or version.major > 3 or Version(pandas.__version__).major < 3:
        return None
    return (
        f"With pandas {pandas.__version__}, `createDataFrame` of Spark {version} turns a missing "
        "string into the text 'NaN'. Run: pip install 'pandas<3'"
    )
