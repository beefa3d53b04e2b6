"""The `batchloom` command, which also prints, as it exits, how the engine ended its requests."""

import atexit
import json
from collections import Counter

from batchloom_server.cli.main import main
from batchloom_server.engine.core import Engine
from batchloom_server.engine.observer import Observer


class Ends(Observer):
    def __init__(self):
        self.counts = Counter()
        self.open = set()

    def arrived(self, tasks):
        self.open.update(tasks)

    def ended(self, tasks, code):
        self.open.difference_update(tasks)
        is_refusal = tasks[0].error is not None and tasks[0].error.pushback_ms is not None
        self.counts["refused" if is_refusal else code.name] += len(tasks)


if __name__ == "__main__":
    ends, create = Ends(), Engine.__init__

    def create_observed(engine, *arguments, **options):
        create(engine, *arguments, **options)
        engine.observers.append(ends)

    Engine.__init__ = create_observed
    atexit.register(lambda: print("ends:", json.dumps(ends.counts + Counter(never=len(ends.open)))))
    main()
