import pytest
import torch

from tests import assets, toys


@pytest.fixture(autouse=True)
def use_deterministic_cudnn():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@pytest.fixture
def case(device):
    """A small CNN with eight images that it classifies as labelled."""
    model = assets.create_small_cnn().to(device)
    return model, *toys.create_batch(model, device=device)
