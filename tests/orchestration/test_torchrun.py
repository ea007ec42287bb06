import socket

import pytest

from clipsieve.orchestration.torchrun import announce, find_leader


def test_a_node_joins_only_a_leader_that_answers(tmp_path):
    address = announce(tmp_path / "leader", "127.0.0.1")
    with pytest.raises(SystemExit, match="node 0 did not start"):
        find_leader(tmp_path / "leader", 0.1)
    with socket.create_server(address):
        assert find_leader(tmp_path / "leader", 10) == address
