import gc
import os
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.ranks import Ranks

STARTUP = str(Path(__file__).parent / "support" / "startup")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [STARTUP, os.environ.get("PYTHONPATH")]))
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # A thread that spins takes a core from the other test workers.
# Ranks outnumber the cores. A gloo thread that displaces another on waking then spins on the lock which that one holds.
with suppress(OSError):  # Some sandboxes have no such policy.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

LONGEST = ("test_launch", "test_examples", "test_export_hf", "test_any_model", "test_residency", "test_random_programs")


def pytest_collection_modifyitems(items):
    """Each file goes to one worker. A long one at the end would leave the others idle."""
    items.sort(key=lambda item: item.path.stem not in LONGEST)


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """Or each collection would walk all that the tests so far have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def ranks():
    """`ranks(2).run(function)`. Pools of up to three ranks stay for the whole run; larger ones, until the next."""
    pools = {}

    def pool(size, nodes=1):
        for other in pools.values():
            if other.size > 3 and size > 3 and (other.size, other.nodes) != (size, nodes):
                other.close()
        return pools.setdefault((size, nodes), Ranks(size, nodes))

    yield pool
    for each in pools.values():
        each.close()
