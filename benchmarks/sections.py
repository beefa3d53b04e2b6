"""The parts of a run, in their order."""

SECTIONS = {
    "throughput": "section_throughput:throughput",
    "lone": "section_latency:lone",
    "open-loop": "section_latency:open_loop",
    "timer": "section_latency:timer",
    "unary": "section_interfaces:unary",
    "streams": "section_interfaces:streams",
    "stock-callers": "section_interfaces:stock_callers",
    "rest": "section_interfaces:rest",
    "same-function": "section_interfaces:same_function",
    "release": "section_release:release",
    "metrics": "section_throughput:metrics",
    "workers": "section_pressure:workers",
    "overload": "section_pressure:overload",
    "deadlines": "section_pressure:deadlines",
    "priority": "section_pressure:priority",
    "start": "section_start:start",
    "features": "features.section:features",
}
"""Those that measure.py runs, and the function of each."""

ON_REQUEST = ("features",)
"""A whole run leaves these out."""

SCRIPTS = {"kernels": ("kernel_speed.py", "--only", "50257"), "models": ("models.py", "--quick")}
"""Those that have an environment of that name: the script of each, and the flags that make it quick."""
