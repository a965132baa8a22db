"""A reduction over the tag table that keeps a bounded number of candidate questions for each concept."""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial

import numpy as np

from pcs_dask.arrays import Array, Floats, Ints, Mask
from pcs_dask.columns import Columns, Strings, index_in, make_blanks, take, to_numpy
from pcs_dask.digests import mix
from pcs_dask.engine.session import Session
from pcs_dask.kernels.calibration import TagRule, sigmoid
from pcs_dask.labels.matrix import POSITIVE, UNKNOWN, LabelMatrix
from pcs_dask.review.tag_parts import iterate_parts, reduce_partitions
from pcs_dask.sources.catalog import Catalog
from pcs_dask.stages.labelled_rows import find_by_any_id
from pcs_dask.storage.outputs.tags import TagTable, get_score_columns

BORDERLINE_MARGIN = 3.0
"""Like all margins here, in log-odds from the threshold."""
CONTRADICTION_MARGIN = 1.0
"""Small, because training pulls a row's score towards its label even if that is wrong."""
SAMPLING_SCALE = 0.5
"""A row's chance of being a candidate falls by a factor of e with each such step from the threshold."""


class Kind(IntEnum):
    """The first three are uniform samples of the strata of `quality`."""

    RANDOM_TAGGED = 0
    RANDOM_BORDERLINE = 1
    RANDOM_OTHER = 2
    UNCERTAIN = 3
    CONTRADICTED = 4
    UNTRAINED = 5
    """Answered or skipped since the model was trained."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Candidates(Columns):
    ids: Strings
    groups: Ints
    """The concept's column times the number of kinds, plus the kind."""
    priorities: Floats
    margins: Floats
    probabilities: Floats


@dataclass(frozen=True)
class CandidatePool:
    candidates: Candidates
    """By group, and then by descending priority."""
    group_sizes: Ints
    """Shape (concepts, kinds): the rows that each group was sampled from."""
    tagged_counts: Ints
    expected_errors: Floats
    """For each concept, among its unlabelled rows."""

    def get_group(self, column: int, kind: Kind) -> Candidates:
        start, stop = np.searchsorted(self.candidates.groups, np.add(column * len(Kind) + kind, [0, 1]))
        return self.candidates[start:stop]


@dataclass(frozen=True)
class KnownPairs:
    """Signs for the model's concepts."""

    ids: Strings
    matrix: LabelMatrix


@dataclass(frozen=True)
class CandidateScan:
    rule: TagRule
    labels: KnownPairs
    reviewed: KnownPairs
    """Positive for every pair that was answered or skipped."""
    limit: int
    """For each concept's uncertain rows. The other kinds get a quarter of it."""

    @property
    def limits(self) -> Ints:
        return np.array([self.limit // (1 if kind in (Kind.UNCERTAIN, Kind.CONTRADICTED) else 4) for kind in Kind])


def collect_candidates(table: TagTable, scan: CandidateScan, session: Session) -> CandidatePool:
    return reduce_partitions("review", table, _scan_partition, partial(_merge_pools, scan.limits), scan, session)


def compute_margins(rule: TagRule, scores: Floats) -> Floats:
    """Return each score's distance above the lowest that would be tagged, in log-odds. Shape (rows, concepts)."""
    slopes, offsets = rule.sigmoids[:, 0].clip(1e-3).astype(np.float32), rule.sigmoids[:, 1]
    boundary = np.full(len(slopes), -np.inf) if rule.thresholds is None else rule.thresholds
    if rule.min_probability:
        logit = np.log(rule.min_probability / max(1 - rule.min_probability, 1e-9))
        boundary = np.maximum(boundary, (logit - offsets) / slopes)
    if rule.best_only and len(slopes) > 1:
        second, first = np.partition(scores, -2, axis=1)[:, -2:].T[..., None]
        boundary = np.maximum(boundary, np.where(scores == first, second, first))
    return np.asarray(((scores - boundary.astype(np.float32)) * slopes).clip(-50, 50))


def _scan_partition(table: TagTable, catalog: Catalog, scan: CandidateScan) -> CandidatePool:
    names, count = get_score_columns(table.header.model.concepts), len(table.header.model.concepts)
    label_rows, reviewed_rows = find_by_any_id(catalog, scan.labels.ids), index_in(catalog.ids, scan.reviewed.ids)
    empty = Candidates(
        ids=make_blanks(0),
        groups=np.empty(0, np.int64),
        **dict.fromkeys(("priorities", "margins", "probabilities"), np.empty(0)),
    )
    pool = CandidatePool(empty, np.zeros((count, len(Kind)), np.int64), np.zeros(count, np.int64), np.zeros(count))
    for rows, part in iterate_parts(table, catalog, names):
        scores = np.stack([to_numpy(part[name].combine_chunks()) for name in names]).T
        signs, reviewed = _get_signs(scan.labels, label_rows[rows]), _get_signs(scan.reviewed, reviewed_rows[rows])
        seed = table.header.model.generation
        pool = _merge_pools(
            scan.limits, pool, _scan_chunk(catalog[rows], scores, signs, reviewed != UNKNOWN, scan, seed)
        )
    return pool


def _get_signs(known: KnownPairs, indices: Ints) -> Array:
    """Return shape (concepts, rows)."""
    signs = np.zeros((known.matrix.shape[1], len(indices)), np.int8)
    signs[:, indices >= 0] = known.matrix.take_rows(indices[indices >= 0]).to_dense().T
    return signs


def _scan_chunk(
    catalog: Catalog, scores: Floats, signs: Array, is_reviewed: Mask, scan: CandidateScan, seed: int
) -> CandidatePool:
    margins = np.ascontiguousarray(compute_margins(scan.rule, scores).T)
    tagged = np.ascontiguousarray(scan.rule.apply(scores).T)
    is_open, is_borderline, distances = (signs == UNKNOWN) & ~is_reviewed, margins > -BORDERLINE_MARGIN, np.abs(margins)
    uniform, gumbel = _draw_noise(catalog.positions, len(margins), seed)
    choices = {
        Kind.RANDOM_TAGGED: (is_open & tagged, uniform),
        Kind.RANDOM_BORDERLINE: (is_open & ~tagged & is_borderline, uniform),
        Kind.RANDOM_OTHER: (is_open & ~tagged & ~is_borderline, uniform),
        Kind.UNCERTAIN: (is_open, gumbel - distances / np.float32(SAMPLING_SCALE)),
        Kind.CONTRADICTED: (~is_reviewed & (signs * margins < -CONTRADICTION_MARGIN), distances),
        Kind.UNTRAINED: (is_reviewed & (signs == UNKNOWN), -distances),
    }
    parts = []
    for kind, (mask, priorities) in choices.items():
        columns, rows = _find_highest(mask, priorities, int(scan.limits[kind]))
        slopes, offsets = scan.rule.sigmoids[columns].T
        parts.append(
            Candidates(
                ids=take(catalog.ids, rows),
                groups=columns * len(Kind) + kind,
                priorities=priorities[columns, rows],
                margins=margins[columns, rows],
                probabilities=sigmoid(scores[rows, columns] * slopes + offsets),
            )
        )
    has_class = (signs == POSITIVE).any(axis=0) & scan.rule.best_only
    return CandidatePool(
        Candidates.concatenate(parts),
        np.stack([np.count_nonzero(mask, axis=1) for mask, _ in choices.values()], axis=1),
        np.count_nonzero((signs == POSITIVE) | (tagged & (signs == UNKNOWN) & ~has_class), axis=1),
        (sigmoid(-distances) * is_open).sum(axis=1, dtype=np.float64),
    )


def _draw_noise(positions: Ints, concept_count: int, seed: int) -> tuple[Array, Floats]:
    """Return uniform noise, shape (concepts, rows), and Gumbel noise for each row. Neither depends on the chunks.

    The K highest of log-weight plus Gumbel noise are a weighted sample without replacement.
    """
    hashes, multipliers = mix(positions, seed), mix(np.arange(concept_count), seed).astype(np.uint32) | np.uint32(1)
    uniform = (multipliers[:, None] * hashes.astype(np.uint32)).astype(np.float32)
    return uniform, -np.log(-np.log(((hashes >> 32) + 0.5) / 2**32)).astype(np.float32)


def _find_highest(mask: Mask, priorities: Array, limit: int) -> tuple[Ints, Ints]:
    """Return the indices of each concept's `limit` highest priorities within `mask`, and of any ties."""
    if len(full := np.flatnonzero(np.count_nonzero(mask, axis=1) > limit)):
        masked, mask = np.where(mask[full], priorities[full], -np.inf), mask.copy()
        mask[full] = masked >= np.partition(masked, -limit, axis=1)[:, -limit, None]
    columns, rows = np.divmod(np.flatnonzero(mask), mask.shape[1])
    return columns, rows


def _merge_pools(limits: Ints, first: CandidatePool, second: CandidatePool) -> CandidatePool:
    both = Candidates.concatenate([first.candidates, second.candidates])
    order = np.lexsort((-both.priorities, both.groups))
    groups = both.groups[order]
    ranks = np.arange(len(groups)) - np.searchsorted(groups, groups)
    sums = {
        name: getattr(first, name) + getattr(second, name)
        for name in ("group_sizes", "tagged_counts", "expected_errors")
    }
    return replace(first, candidates=both[order[ranks < limits[groups % len(Kind)]]], **sums)
