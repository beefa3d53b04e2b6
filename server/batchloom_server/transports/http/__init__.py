"""HTTP/1.1 on aiohttp and the server's own loop. Imported only when an HTTP listener is asked for."""
