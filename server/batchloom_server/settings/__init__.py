"""The schema of the settings, and the sources that they are read from."""
