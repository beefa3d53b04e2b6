"""A web application as people write one: a client made at import, and used there once."""

import os

from batchloom_client import Client

client = Client(os.environ["TARGET"], retries=0)
client.top_k([1, 2], 1)


def app(environ, start_response):
    position = int(environ["QUERY_STRING"])
    top = client.top_k([[int(index == position) for index in range(256)]], 1, timeout=20)
    start_response("200 OK", [])
    return [f"{top.indices.item()} {top.receipts[0].size}".encode()]
