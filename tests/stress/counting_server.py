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

    def arrived(self, pack):
        self.counts["never"] += len(pack.callers)

    def ended(self, answer, queue):
        error = answer.error
        outcome = "OK" if error is None else error.code.name if error.pushback_ms is None else "refused"
        self.counts["never"] -= answer.count
        self.counts[outcome] += answer.count


if __name__ == "__main__":
    ends, create = Ends(), Engine.__init__

    def create_observed(engine, *arguments, **options):
        create(engine, *arguments, **options)
        engine.observers.append(ends)

    Engine.__init__ = create_observed
    atexit.register(lambda: print("ends:", json.dumps(ends.counts)))
    main()
