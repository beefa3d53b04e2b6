"""The parts of a run, in their order."""

SECTIONS = {
    "throughput": "section_throughput:throughput",
    "lone": "section_latency:lone",
    "open-loop": "section_latency:open_loop",
    "timer": "section_latency:timer",
    "protocols": "section_interfaces:protocols",
    "transports": "section_interfaces:transports",
    "streams": "section_interfaces:streams",
    "metrics": "section_interfaces:metrics",
    "batch-op": "section_interfaces:batch_op",
    "workers": "section_pressure:workers",
    "overload": "section_pressure:overload",
    "priority": "section_pressure:priority",
    "start": "section_start:start",
}
"""Those that measure.py runs, and the function of each."""

SCRIPTS = {"kernels": ("kernel_speed.py", "--only", "50257"), "models": ("models.py", "--quick")}
"""Those that have an environment of that name: the script of each, and the flags that make it quick."""
