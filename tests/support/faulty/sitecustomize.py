"""On PYTHONPATH, this slows a worker's steps, and gives it ways to crash, hang and run out of memory."""

import os
import sys
import time
from importlib import abc, util

CRASH, HANG = 257, 258

if __name__ == "sitecustomize":

    class AfterImport(abc.MetaPathFinder):
        def find_spec(self, name, path, target=None):
            if name == "cluster.worker.loop":
                sys.meta_path.remove(self)
                from engine.execution.runner import Runner

                launch = Runner.launch
                openings = {}  # Each prompt's first two tokens, which may come in two chunks.

                def faulty(runner, plan, *arguments):
                    if arguments:  # The step loop's calls, and not those that measure the model.
                        if len(plan) > int(os.environ.get("MOST_SEQUENCES", 1 << 30)):
                            raise MemoryError
                        for chunk in plan:
                            if chunk.position == 0:
                                openings[chunk.request_id] = chunk.token_ids[:2]
                            elif chunk.position == 1:
                                openings.setdefault(chunk.request_id, []).append(chunk.token_ids[0])
                        first = [openings[chunk.request_id] for chunk in plan if chunk.position < 2]
                        if [CRASH, CRASH] in first:
                            os._exit(1)
                        time.sleep(1e6 if [HANG, HANG] in first else float(os.environ.get("STEP_S", 0.01)))
                    return launch(runner, plan, *arguments)

                Runner.launch = faulty
                return util.find_spec(name)
            return None

    sys.meta_path.insert(0, AfterImport())
