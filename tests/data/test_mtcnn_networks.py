import pytest
import torch

from faceage.benchmarks.stock_mtcnn import load_stock_mtcnn
from faceage.vision.mtcnn_networks import MtcnnNetwork


@pytest.mark.parametrize(("name", "shape"), [("pnet", (21, 30)), ("rnet", (24, 24)), ("onet", (48, 48))])
def test_network_matches_stock_network(name, shape):
    images = torch.rand(3, 3, *shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    network = MtcnnNetwork(name, torch.device("cpu"))
    torch.testing.assert_close(network(images), getattr(load_stock_mtcnn(), name)(images))
