"""The load tester behind `batchloom load`, for scripts."""

from batchloom_client.load.drivers import Driver, NativeDriver
from batchloom_client.load.report import Report
from batchloom_client.load.runner import run_load
from batchloom_client.load.workload import Generated, Workload

__all__ = ["Driver", "Generated", "NativeDriver", "Report", "Workload", "run_load"]
