"""Links between two processes: NCCL on a GPU, and otherwise Gloo."""

import pytest
import torch

from kvtransfer.probe import Probe


def test_two_processes_send_to_each_other_at_once_and_one_survives_the_other(device):
    with Probe(device, piece_timeout_s=10) as probe:
        assert all(probe.exchange() > 0 for _ in range(5))
        probe.peer.kill()
        probe.peer.wait()
        with pytest.raises(ConnectionError):
            probe.exchange()
    assert torch.ones(8, device=device).sum().item() == 8
    with Probe(device) as probe:
        assert probe.exchange() > 0
