import pytest

from tests.support.ranks import Ranks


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
