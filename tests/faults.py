"""Injected faults."""

import itertools

from pcs_dask.storage.location import Location


class Killed(BaseException):
    pass


def fail_from(patch, nth, error):
    """Make the nth write or deletion fail, and all later ones: a dead process cleans nothing up."""
    calls = itertools.count()
    for name, method in (("write", Location.write), ("delete", Location.delete)):

        def failing(*arguments, original=method, **options):
            if next(calls) >= nth:
                raise error
            return original(*arguments, **options)

        patch.setattr(Location, name, failing)
