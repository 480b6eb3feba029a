"""A folder of small agent sessions."""

import json


def write_sessions(folder, sessions=4, turns=6, first_blocks=20, pause_s=5.0):
    """Each turn repeats the one before it, and adds two blocks of 64 tokens."""
    folder.mkdir()
    for session in range(sessions):
        requests = [
            {
                "t": 9.0 * turn,
                "in": 64 * blocks + 9,
                "out": 30,
                "hash_ids": [*range(1, blocks + 1)],
                "think_time": pause_s,
            }
            for turn, blocks in enumerate(range(first_blocks, first_blocks + 2 * turns, 2))
        ]
        (folder / f"{session}.json").write_text(
            json.dumps({"block_size": 64, "tool_tokens": 130, "requests": requests})
        )
    return folder
