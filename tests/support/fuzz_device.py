"""The random cases of fuzz_pairwise on a device, under random tilings, against `pairwise_ref`."""

import argparse
import sys
from unittest.mock import patch

import hmlp
from hmlp.cuda.tiling import Tiling, forced
from hmlp.pruning import cells, plan
from tests.support.device import cp, fetched
from tests.support.fuzz_pairwise import Case, compare


def random_tiling(rng):
    tile_m, tile_n, threads_m, threads_n = rng.choices([1, 2, 4], k=4)
    return Tiling(
        *(tile_m * threads_m, tile_n * threads_n, tile_m, tile_n, rng.choice([2, 4, 8])),
        stages=rng.choice([0, 1, 2, 2]),
        split_n=rng.choice([1, 1, 2, 3]),
        tile_r=rng.choice([1, 2, 4]),
    )


def check(seed):
    """Raises AssertionError where the two differ. Tells whether the case gave values."""
    case = Case(seed, with_keywords=True)
    case.keywords.pop("blocks", None)
    tiling = random_tiling(case.rng) if case.rng.random() < 0.8 else None
    expected = case.outcome(hmlp.pairwise_ref)
    try:
        with (
            forced(tiling),
            patch.object(plan, "LEAST_WORK", 1),
            patch.multiple(cells, LEAST_PAIRS=1, LEAST_CELL=case.rng.choice([1, 3, 4])),
        ):
            found = case.outcome(hmlp.pairwise, cp.asarray)
        if isinstance(expected, Exception) or "registers in a thread" in str(found):
            return False
        if isinstance(found, Exception):
            raise found
        compare(case, fetched(found), expected)
    except Exception as error:
        error.add_note(f"{case.report}\n{tiling}")
        raise
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--cases", type=int, default=500, help="how many cases to run")
    arguments, sys.modules["cupy"] = parser.parse_args(), cp
    gave_values = sum(check(seed) for seed in range(arguments.first, arguments.first + arguments.cases))
    print(f"{gave_values} of {arguments.cases} cases gave values, and all those agree")
    return gave_values <= arguments.cases / 2


if __name__ == "__main__":
    sys.exit(main())
