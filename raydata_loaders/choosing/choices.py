"""The loader's members that choose samples, for batches of any kind.

A choice of samples always comes before a way to draw them, in whichever order the user names the two.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_loaders.batches.base import Batches
from raydata_loaders.batches.by_class import ByClass, Groups, Shares, by_class
from raydata_loaders.batches.indexed import Indexed
from raydata_loaders.batches.items import ItemBatches
from raydata_loaders.batches.mixture import Mixture
from raydata_loaders.batches.packed import Packed
from raydata_loaders.batches.selection import Selection
from raydata_loaders.choosing.classes import by_column, checked_shares, classes_of
from raydata_loaders.choosing.expressions import Predicate
from raydata_loaders.choosing.metadata import Metadata
from raydata_loaders.choosing.subsets import filtered, own_unit, selected, split_by_count, split_by_name
from raydata_loaders.errors import LoaderError
from raydata_loaders.options import check_choice, check_int, strings

_DATASET = "dataset"


def _source(batches: Batches) -> Indexed | Packed | ItemBatches:
    """The batches that have each sample once."""
    source = batches.source if isinstance(batches, ByClass) else batches
    assert isinstance(source, Indexed | Packed | ItemBatches)
    return source


def metadata_of(batches: Batches, dataset: str | None = None) -> Metadata:
    return Metadata(_source(batches).selection, batches.options, None if dataset is None else {_DATASET: dataset})


def _over(batches: Batches, samples: Any) -> Batches:
    """The same batches, of other samples."""
    source = _source(batches).with_selection(samples)
    if not isinstance(batches, ByClass):
        return source
    classes = classes_of(metadata_of(source), batches.classes.column)
    return by_class(source, classes, batches.shares, batches.groups, batches.options)


def _each(mixture: Mixture, work: Callable[[Batches, str], Any]) -> list[Any]:
    found = []
    for each in mixture.members:
        try:
            found.append(work(each.batches, each.name))
        except LoaderError as error:
            error.args = (f"In the dataset {each.name!r}: {error.args[0]}", *error.args[1:])
            raise
    return found


def metadata(batches: Batches, columns: str | Sequence[str] | None) -> pa.Table:
    names = None if columns is None else strings("columns", columns)
    if not isinstance(batches, Mixture):
        return metadata_of(batches).table(names)
    tables = _each(batches, lambda part, name: metadata_of(part, name).table(names and (_DATASET, *names)))
    try:
        return pa.concat_tables(tables, promote_options="permissive").unify_dictionaries()
    except pa.ArrowException as error:
        raise LoaderError(f"The datasets differ in a column's type ({error}). Name others in columns=.") from None


def filter_by(batches: Batches, expression: Any) -> Batches:
    predicate = Predicate(expression)

    def kept(part: Batches, dataset: str | None) -> Batches:
        columns = metadata_of(part, dataset)
        return _over(part, filtered(columns.samples, predicate, columns.column))

    return batches.over(_each(batches, kept)) if isinstance(batches, Mixture) else kept(batches, None)


def select(batches: Batches, ids: Any, invert: bool) -> Batches:
    check_choice("invert", invert, (True, False))
    if isinstance(batches, Mixture):
        raise LoaderError(
            "An id of a mixture counts within one dataset. Select in that loader before you mix it, or filter by the "
            "columns 'dataset' and 'id'."
        )
    return _over(batches, selected(_source(batches).selection, ids, bool(invert)))


def split(batches: Batches, sizes: Sequence[float], by: str | None, seed: int, stable: bool) -> list[Batches]:
    if isinstance(batches, Mixture):
        raise LoaderError("A mixture loader cannot be split. Split what it is made of.")
    source = _source(batches)
    samples = source.selection
    if isinstance(source, Packed) and len(samples) == 1 and isinstance(sizes, Sequence) and len(sizes) > 1:
        way_out = "Mark its documents with eos=" if source.reader.meta.token_files else "Divide it into files or rows"
        raise LoaderError(f"{source.selection.shown(0)}: a split divides documents, and there is only one. {way_out}.")
    groupings = samples.reader.groupings if isinstance(samples, Selection) else ()
    unit = own_unit(samples, by) if by is None or by in groupings else by_column(metadata_of(batches), by)
    divide = split_by_name if stable else split_by_count
    return [_over(batches, part) for part in divide(samples, sizes, unit, seed)]


def _drawn(
    batches: Batches, column: str, shares: Callable[[list[Any]], Shares] | None, groups: Groups | None
) -> ByClass:
    """`resample` and `batch_by` go together if they name one column: the first gives the shares of the groups."""
    if not isinstance(batches, ByClass):
        classes = classes_of(metadata_of(batches), column)
        return by_class(_source(batches), classes, shares and shares(classes.names), groups, batches.options)
    classes = batches.classes
    if column != classes.column or (shares and batches.shares) or (groups and batches.groups):
        raise LoaderError(
            f"This loader draws by the classes of {classes.column!r} already, and by {column!r} would undo that. "
            "Use resample and batch_by once each, and by the same column."
        )
    own = shares(classes.names) if shares else batches.shares
    return by_class(batches.source, classes, own, groups or batches.groups, batches.options)


def resample(
    batches: Batches, by: str, power: float, weights: Mapping[Any, float] | None, epoch_samples: int | None
) -> Batches:
    def shares(names: list[Any]) -> Shares:
        return checked_shares(by, names, power, weights, epoch_samples)

    if not isinstance(batches, Mixture):
        return _drawn(batches, by, shares, None)
    if by != _DATASET:
        raise LoaderError(
            f"A mixture's weights set the shares of its datasets, and shares by {by!r} would undo them. Resample each "
            'loader before you mix it, or pass by="dataset".'
        )
    names, sizes = [each.name for each in batches.members], [each.batches.num_samples for each in batches.members]
    checked = shares(names)
    return batches.weighted(checked.of(by, names, np.array(sizes)).tolist(), checked.epoch_samples)


def batch_by(batches: Batches, column: str, groups: int, each: int) -> Batches:
    shape = Groups(check_int("groups", groups), check_int("each", each))
    if isinstance(batches, Mixture):
        return batches.over(_each(batches, lambda part, _: _drawn(part, column, None, shape)))
    return _drawn(batches, column, None, shape)
