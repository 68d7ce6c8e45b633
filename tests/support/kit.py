"""Which of the kit's cases the suite has time for."""

import re

from attnreg import kit

_LARGE = re.compile(
    "numerics|long|skewed|sweep|memory|shared_prefixes|large_|many_|_draw_|far_limit|hybrid|restart"
)


def small(names):
    """Those with only short steps. Saved reports, and the GPU's tests, have the rest."""
    return [name for name in map(str, names) if not _LARGE.search(name)]


def small_cases(backend, **options):
    cases = kit.cases(backend, **options)
    return [case for case in cases if case.name in small(cases)]
