"""Every use of Ray's private API, each with its reason and a fallback for when Ray changes it."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

_EVALUATOR = "ray.data._internal.planner.plan_expression.expression_evaluator"


def _holder(module: str, owner: str | None, *names: str) -> Any:
    """The module, or its class `owner`, if it still has all of `names`."""
    try:
        target: Any = importlib.import_module(module)
    except ImportError:
        return None
    target = getattr(target, owner, None) if owner else target
    return target if all(hasattr(target, name) for name in names) else None


@contextlib.contextmanager
def _replaced(module: str, owner: str | None, name: str, value: Any) -> Iterator[bool]:
    if (target := _holder(module, owner, name)) is None:
        yield False
        return
    before = getattr(target, name)
    setattr(target, name, value)
    try:
        yield True
    finally:
        setattr(target, name, before)


def without_dashboard() -> contextlib.AbstractContextManager[bool]:
    """Even `include_dashboard=False` starts a process that asks the cloud metadata addresses where it is.

    Fallback: that process starts, and the caller warns.
    """
    return _replaced("ray._private.node", "Node", "start_api_server", lambda *args, **kwargs: None)


def without_train_cleaner(applies: Callable[[], bool]) -> bool:
    """Ray Train starts an actor that polls the dashboard. With none, each run ends 12 s late, in a traceback.

    The actor frees what a dead run had reserved, which an embedded Ray does by ending with its program.
    Fallback, also if Ray Train is imported only later: the delay and the traceback, which do no other harm.
    """
    trainer: Any = sys.modules.get("ray.train.v2.api.data_parallel_trainer")
    cleaner: Any = getattr(trainer, "PlacementGroupCleanerCallback", None)
    idle: Any = getattr(sys.modules.get("ray.train.v2._internal.execution.callback"), "ControllerCallback", None)
    if cleaner and idle:
        trainer.PlacementGroupCleanerCallback = lambda: idle() if applies() else cleaner()
    return bool(cleaner and idle)


def on_loopback() -> contextlib.AbstractContextManager[bool]:
    """Ray reads the switch for this from the environment at import, which may be past.

    Fallback: the environment variable alone, which the caller sets too.
    """
    return _replaced("ray._private.ray_constants", None, "ENABLE_RAY_CLUSTER", False)


def without_uv_upload() -> contextlib.AbstractContextManager[bool]:
    """Under `uv run`, Ray packs up the working directory for its workers, and fails if that holds data.

    Workers on this machine need no copy. Ray reads this switch at import too. Fallback: as for `on_loopback`.
    """
    return _replaced("ray._private.ray_constants", None, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)


def machine_cpus() -> int:
    """The CPUs that Ray would offer here, which heeds a container's limit. Fallback: all that the machine has."""
    utils = _holder("ray._private.utils", None, "get_num_cpus")
    return int(utils.get_num_cpus(override_docker_cpu_warning=True)) if utils else os.cpu_count() or 1


def require_tokens() -> None:
    """Before 2.59 Ray asks for tokens only with RAY_AUTH_MODE, which it may have read already.

    Fallback: the variable alone.
    """
    raylet = _holder("ray._raylet", None, "get_authentication_mode", "AuthenticationMode", "Config")
    if "RAY_AUTH_MODE" in os.environ or (
        raylet and raylet.get_authentication_mode() == raylet.AuthenticationMode.TOKEN
    ):
        return
    os.environ["RAY_AUTH_MODE"] = "token"  # For good, since Ray reads it again when it connects.
    if raylet:
        raylet.Config.initialize("")


def started_cluster() -> str | None:
    """The address that `ray start` left on this machine. `ray.init` would hang on it if it is stale.

    Fallback: none is found, and RAY_ADDRESS names a cluster.
    """
    try:
        from ray._private.utils import read_ray_address
    except ImportError:
        return None
    return read_ray_address() or None


def actors_outside_groups() -> list[tuple[str, dict[str, float]]]:
    """The node of each living actor that is in no placement group, and what it reserves. The public way to ask needs
    the dashboard.

    Fallback: none, so their CPUs are taken for those of other tasks, which are waited for much longer.
    """
    try:
        from ray._private.state import state

        row = importlib.import_module("ray.core.generated.gcs_pb2").ActorTableData
        actors = map(row.FromString, state._connect_and_get_accessor().get_actor_table(None, "ALIVE"))
        return [(each.node_id.hex(), dict(each.required_resources)) for each in actors if not each.placement_group_id]
    except (ImportError, AttributeError, TypeError):
        return []


def _job_entry(name: str) -> str:
    """Ray deletes the entries of a job's remote functions when the job ends, and so one that is named like them."""
    import ray

    return f"RemoteFunction:{ray.get_runtime_context().get_job_id()}:raydata_loaders:{name}"


def put_for_job(name: str, value: bytes) -> None:
    """Keep `value` in the head node's memory until this job ends. `ray.put` cannot be called from within a pickle.

    Fallback: `get_for_job` finds nothing, and tasks use the keys of their own node.
    """
    if table := _holder("ray.experimental.internal_kv", None, "_internal_kv_put"):
        table._internal_kv_put(_job_entry(name), value, namespace="fun")


def get_for_job(name: str) -> bytes | None:
    table = _holder("ray.experimental.internal_kv", None, "_internal_kv_get")
    return table and table._internal_kv_get(_job_entry(name), namespace="fun")


def with_own_context(dataset: Any) -> Any | None:
    """A copy of the Dataset whose settings can be changed. Every Dataset that derives from one shares its context.

    Fallback: None, and the caller checks the settings that it cannot change.
    """
    with contextlib.suppress(AttributeError, TypeError):
        copy = type(dataset).copy(dataset, _deep_copy=True)
        return copy if copy.context is not dataset.context else None
    return None


def lend_statistics(written: Any, dataset: Any) -> None:
    """Let `dataset.stats()` tell of the write of `written`, which derives from it, as it does after Ray's own writes.

    Fallback: only the result of `prepare` has them.
    """
    if hasattr(dataset, "_write_ds"):
        dataset._write_ds = written._write_ds


def datasources(dataset: Any) -> list[Any]:
    """Those that an execution of the Dataset would read. Only its logical plan knows them.

    Fallback: none, so the Dataset is taken for one of Ray's own.
    """
    try:
        operators = list(dataset._logical_plan.dag.post_order_iter())
    except AttributeError:
        return []
    found = (getattr(each, "datasource", None) or getattr(each, "_datasource", None) for each in operators)
    return [source for source in found if source is not None]


def wrap_dataset_method(name: str, wrap: Callable[[Any], Any]) -> None:
    """Every operator returns a plain Dataset, so a subclass would lose its methods at the first `map_batches`.

    Fallback: Ray has no such method, and there is nothing to wrap.
    """
    if dataset := _holder("ray.data", "Dataset", name):
        setattr(dataset, name, wrap(getattr(dataset, name)))


def operators(dataset: Any) -> list[Any] | None:
    """The Dataset's logical plan, from its last operator back to its source, or to an operator with several inputs.

    Fallback: None, and the caller says that this version of Ray must run the Dataset itself.
    """
    try:
        chain = [dataset._logical_plan.dag]
        while len(chain[-1].input_dependencies) == 1:
            chain += chain[-1].input_dependencies
    except AttributeError:
        return None
    return chain


def argument(operator: Any, name: str) -> Any:
    """What a logical operator or an expression was given. Older versions of Ray put an underscore before each name."""
    return getattr(operator, name, None) or getattr(operator, f"_{name}", None)


def shuffle_seed(operator: Any) -> int | None:
    return operator.seed_config.seed if hasattr(operator, "seed_config") else operator._seed


def dropped_columns(fn: Any) -> list[str] | None:
    """If `fn` is what `drop_columns` hands to `map_batches`, its columns. Fallback: it runs as a user's function."""
    if getattr(fn, "__qualname__", "") != "Dataset.drop_columns.<locals>.drop_columns":
        return None
    names = inspect.getclosurevars(fn).nonlocals.get("cols")
    return [names] if isinstance(names, str) else names


def project(table: Any, expressions: list[Any]) -> Any:
    """What `with_column` and its like make of an Arrow table."""
    from ray.data._internal.planner.plan_expression.expression_evaluator import eval_projection

    return eval_projection(expressions, table)


def evaluate(expression: Any, table: Any) -> Any:
    """What an expression of Ray Data gives for an Arrow table, as in `Dataset.filter`. Fallback: pyarrow's own."""
    if evaluator := _holder(_EVALUATOR, None, "eval_expr"):
        return evaluator.eval_expr(expression, table)
    import pyarrow.dataset

    return pyarrow.dataset.dataset(table).to_table(columns={"": expression.to_pyarrow()})[0]


def columns_of(expression: Any) -> list[str]:
    """The names of the columns that an expression of Ray Data uses."""
    from ray.data.expressions import ColumnExpr, Expr

    if isinstance(expression, ColumnExpr):
        return [expression.name]
    fields = list(vars(expression).values())
    lists = [each.values() if isinstance(each, dict) else each for each in fields if isinstance(each, dict | list)]
    inner = [each for values in (fields, *lists) for each in values if isinstance(each, Expr)]
    return list(dict.fromkeys(name for each in inner for name in columns_of(each)))


def is_repeatable(expression: Any) -> bool:
    """Older versions of Ray have no expression that is not."""
    return bool(getattr(expression, "is_idempotent", lambda: True)())


def _local_of_caller(function: str, name: str) -> Any:
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == function)
    return next((frame.f_locals.get(name) for frame in frames), None)


def datasets_of_fit() -> dict[str, Any]:
    """Those of the trainer whose `fit` is copying its DataConfig. Ray shows them to that only after workers started.

    Fallback: none, and a Dataset is refused when the first worker asks for its shard.
    """
    return getattr(_local_of_caller("_create_default_callbacks", "self"), "datasets", {})


def shard_has_state() -> bool:
    """Whether the `configure` that is running serves `get_dataset_shard(state_dict=)`. Ray does not hand that on.

    Fallback: False, and Ray logs that it ignores the state.
    """
    return bool(getattr(_local_of_caller("_create_dataset_iterators", "dataset_info"), "state_dict", None))
