"""Every rank runs these tests in step. Each writes its own copy of a checkpoint, from the same seed."""

import datetime

import pytest
import torch.distributed
from torch.distributed.device_mesh import init_device_mesh


@pytest.fixture(scope="session", autouse=True)
def mesh(request):
    torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    yield init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    if not request.session.testsfailed:  # a rank that failed is out of step, and would wait for the timeout
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
