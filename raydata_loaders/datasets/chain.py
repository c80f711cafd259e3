"""A Dataset's logical plan as a loader's batches and chain of maps."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from raydata_loaders.batches.base import Batches
from raydata_loaders.batches.maker import BlockMaker
from raydata_loaders.batches.maps import OWN_TRANSFORMS, Actors, Map
from raydata_loaders.batches.rows import RowBatches
from raydata_loaders.batches.views import Columns, View, Whole
from raydata_loaders.choosing.choices import metadata_of
from raydata_loaders.choosing.expressions import Predicate
from raydata_loaders.choosing.metadata import as_arrow
from raydata_loaders.choosing.subsets import filtered
from raydata_loaders.datasets.formats import FORMATS, Arrow, EachRow
from raydata_loaders.errors import LoaderError, first_few
from raydata_loaders.index.metadata import SampleColumn
from raydata_loaders.options import DatasetOptions
from raydata_loaders.runtime.ray import internals
from raydata_loaders.runtime.ray.internals import argument
from raydata_loaders.transforms import Bucket
from raydata_loaders.transforms.draws import key

_PREPARE = "Run the Dataset once with prepare(dataset, out), and train on read_table(out)"
_FOR_TASKS_ONLY = ("max_calls", "max_retries", "retry_exceptions", "scheduling_strategy")


def _kind(node: Any) -> str:
    """Of an operator or an expression."""
    return type(node).__name__


def _refusal(operator: Any, why: str, way_out: str = _PREPARE) -> LoaderError:
    return LoaderError(f"The Dataset's step {operator.name} {why}. {way_out}.")


def _check_known(columns: Mapping[str, Any], names: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in columns]:
        raise LoaderError(f"there is no column {first_few(unknown)} among {first_few(list(columns))}")


def select_columns(columns: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    _check_known(columns, names)
    return {name: columns[name] for name in names}


def drop_columns(columns: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    _check_known(columns, names)
    return {name: values for name, values in columns.items() if name not in names}


def rename_columns(columns: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    _check_known(columns, list(names))
    renamed = {names.get(name, name): values for name, values in columns.items()}
    if len(renamed) < len(columns):
        raise LoaderError(f"two columns would have one name, with {dict(names)} among {first_few(list(columns))}")
    return renamed


def _projection(operator: Any) -> Map:
    expressions = argument(operator, "exprs")
    kinds, rest = list(map(_kind, expressions)), expressions[1:]
    if set(kinds) == {"ColumnExpr"}:
        return Map(functools.partial(select_columns, names=[each.name for each in expressions]), Columns())
    if kinds[0] == "StarExpr" and all(argument(each, "is_rename") for each in rest):
        return Map(functools.partial(rename_columns, names={each.expr.name: each.name for each in rest}), Columns())
    return Map(internals.project, Arrow(), args=[expressions])


def _function(operator: Any) -> Map:
    fn, batch_format = argument(operator, "fn"), argument(operator, "batch_format")
    if (dropped := internals.dropped_columns(fn)) is not None:
        return Map(functools.partial(drop_columns, names=dropped), Columns())
    if argument(operator, "ray_remote_args_fn"):
        raise _refusal(operator, "has ray_remote_args_fn, and a pool's actors are all alike", "Pass the resources")
    if batch_format not in FORMATS:
        raise _refusal(operator, f"has batch_format={batch_format!r}", 'Pass "numpy", "pandas" or "pyarrow"')
    view: View = EachRow() if _kind(operator) == "MapRows" else FORMATS[batch_format]()
    args, kwargs = argument(operator, "fn_args") or (), argument(operator, "fn_kwargs") or {}
    if type(fn) in OWN_TRANSFORMS and type(view) is FORMATS["numpy"] and not (args or kwargs):
        view = Whole()
    remote_args, batch_size = argument(operator, "ray_remote_args") or {}, argument(operator, "batch_size")
    remote_args = {name: value for name, value in remote_args.items() if name not in _FOR_TASKS_ONLY}
    return Map(
        fn,
        view,
        batch_size=batch_size if isinstance(batch_size, int) else None,
        args=tuple(args),
        kwargs=kwargs,
        constructor_args=tuple(argument(operator, "fn_constructor_args") or ()),
        constructor_kwargs=argument(operator, "fn_constructor_kwargs") or {},
        actors=Actors.asked_for(fn, argument(operator, "compute"), remote_args),
    )


def shuffled(options: DatasetOptions, seed: int | None) -> DatasetOptions:
    """With the seed of a later shuffle too. There is one seed for order and draws, so two different ones make it."""
    if seed is None or seed == options.seed:
        return replace(options, shuffle=True)
    return replace(options, shuffle=True, seeded=True, seed=key(options.seed, seed) >> 1 if options.seeded else seed)


def _bucketed(batches: Batches, operator: Any) -> Batches:
    bucket = argument(operator, "fn")
    if isinstance(batches, RowBatches) and (bucketed := batches.bucketed(bucket.key, bucket.batch_size)):
        return bucketed
    raise _refusal(
        operator,
        f"cannot go by {bucket.key!r}, as batches are planned from the lengths that the reader has in its index",
        "Name a ragged column of the reader, in one Bucket, or leave the step out",
    )


def _before_projection(expressions: Sequence[Any], name: str) -> str | None:
    for each in reversed(expressions):
        if _kind(each) != "StarExpr" and each.name == name:
            inner = each.expr if _kind(each) == "AliasExpr" else each
            return inner.name if _kind(inner) == "ColumnExpr" else None
    renamed = any(argument(each, "is_rename") and each.expr.name == name for each in expressions)
    known = all(_kind(each) in ("StarExpr", "AliasExpr", "ColumnExpr") for each in expressions)
    return name if known and not renamed and "StarExpr" in map(_kind, expressions) else None


def _source(name: str | None, earlier: Sequence[Any]) -> str | None:
    """The reader's column with the values that `name` has after the `earlier` operators. None if they may differ."""
    for operator in reversed(earlier):
        if _kind(operator) == "Project":
            name = name and _before_projection(argument(operator, "exprs"), name)
        elif (dropped := internals.dropped_columns(argument(operator, "fn"))) is None or name in dropped:
            return None
    return name


def _filtered(batches: Batches, operator: Any, earlier: Sequence[Any]) -> Batches:
    """As `Loader.filter`, on the values that Ray would see there."""
    if (expression := argument(operator, "predicate_expr")) is None:
        way_out = f"Pass expr= an expression of ray.data.expressions.col. Or else: {_PREPARE}"
        raise _refusal(operator, "runs a function on each row, so batches cannot be planned", way_out)
    if not isinstance(batches, RowBatches):
        raise _refusal(operator, "would drop packed rows", "Filter the documents of a loader, and pass it as subset=")
    declared = metadata_of(batches).declared
    known = {name: each._replace(values=each.in_dataset) for name, each in declared.items() if each.in_dataset}
    known |= {"path": declared["file"]} if batches.options.include_paths else {}
    sources = {name: _source(name, earlier) for name in internals.columns_of(expression)}
    for name, source in sources.items():
        if source is None:
            way_out = f"Put the filter first. Or else: {_PREPARE}"
            raise _refusal(operator, f"uses {name!r}, which an earlier step may have made or changed", way_out)
        if source not in known:
            why = f"uses {name!r}, and without reading the rows only {first_few(list(map(repr, known)), 30)} are known"
            raise _refusal(operator, why, f"Check the name. Or else: {_PREPARE}")

    def find(name: str) -> SampleColumn:
        column = known[sources.get(name) or name]
        return column._replace(values=lambda ids: as_arrow(column.values(ids)))

    return batches.with_selection(filtered(batches.selection, Predicate(expression), find, sources))


def maker_of_dataset(dataset: Any) -> BlockMaker:
    """With the smallest batches that its options allow. It raises for a step that a loader cannot take."""
    if (operators := internals.operators(dataset)) is None:
        raise LoaderError(f"The steps of this {type(dataset).__name__} cannot be read with this Ray. {_PREPARE}.")
    source, *steps = reversed(operators)
    if (origin := getattr(argument(source, "datasource"), "origin", None)) is None:
        raise _refusal(source, "is none of the read_* functions of raydata_loaders, whose rows have an index")
    options, maps, buckets = origin.options, [], []
    filters = []
    mapped: list[Any] = []  # the operators of the maps
    for step in steps:
        kind = _kind(step)
        if kind in ("RandomShuffle", "RandomizeBlocks"):
            options = shuffled(options, internals.shuffle_seed(step))
        elif kind == "Filter":
            filters.append((step, list(mapped)))
        elif kind == "MapBatches" and isinstance(argument(step, "fn"), Bucket):
            buckets.append(step)
        elif kind in ("Project", "MapBatches", "MapRows"):
            maps.append(_projection(step) if kind == "Project" else _function(step))
            mapped.append(step)
        else:
            raise _refusal(step, "may change which rows there are or where they lie, so batches cannot be planned")
    batches = origin.batches(replace(options, batch_size=1))
    for step, earlier in filters:
        batches = _filtered(batches, step, earlier)
    return BlockMaker(functools.reduce(_bucketed, buckets, batches), tuple(maps))
