"""Long checks, outside pytest and CI. docs/deployment.md has the command for each."""
