"""The `ranks` fixture: `ranks(2, check, *arguments)` runs `check` in two processes."""

import pytest
import torch
from rank_pool import RankPool


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    if not (torch.distributed.is_available() and torch.distributed.is_gloo_available()):
        pytest.skip("needs torch.distributed with gloo")
    pools = {}

    def run(world, check, *arguments):
        return pools.setdefault(world, RankPool(world, tmp_path_factory.mktemp)).run(check, *arguments)

    yield run
    for pool in pools.values():
        pool.stop()
