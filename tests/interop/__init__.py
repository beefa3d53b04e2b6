"""Tests with other projects' clients. `run` starts them; their names keep them out of a plain pytest run."""
