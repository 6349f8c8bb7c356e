"""What joining a job tells the communication libraries."""

import os

import pytest

from gan_dist.distributed.cluster import join
from gan_dist.runtime.launcher import Launch


@pytest.mark.parametrize(
    ("size", "local_size", "chosen", "expected"),
    [
        (2, 2, None, "^ofi,tcp"),
        (2, 2, "^openib", "^openib,ofi,tcp"),
        (2, 2, "self,ofi", "self,ofi"),
        (4, 2, None, None),
        (4, 2, "^openib", "^openib"),
        (1, 1, None, "^ofi,tcp"),
        (0, 1, None, None),  # a lone process may go on to launch a job on several hosts
    ],
)
def test_the_network_is_left_out_only_by_the_ranks_of_one_host(size, local_size, chosen, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", env := {"OMPI_MCA_btl": chosen} if chosen else {})
    join._skip_fabrics(Launch("mpirun", size=size, local_size=local_size) if size else Launch())
    assert env.get("OMPI_MCA_btl") == expected
