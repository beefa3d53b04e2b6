"""Calls an op once at a time until a line arrives on standard input, and prints the seconds that each call took."""

import select
import sys
import time

from batchloom_client import Client

if __name__ == "__main__":
    target, op = sys.argv[1:]
    with Client(target, retries=0) as client:
        client.call(op, {"text": ["hello"]})
        print("connected", flush=True)
        while not select.select([sys.stdin], [], [], 0)[0]:
            began = time.perf_counter()
            client.call(op, {"text": ["hello"]})
            print(time.perf_counter() - began)
