"""Keep the idle helper processes of a local Ray cluster from interrupting a CPU worker.

Each wakes up about 150 times a second. Every such wake-up preempts one of the worker's threads, for
which all the others then wait, and on two cores that costs about a seventh of a step.
"""

import os
import sys
from contextlib import suppress

import psutil

LOWEST_PRIORITY = 19
# Parts of command lines. The raylet is not among them, because the workers that it starts would inherit its priority.
HELPER_PROCESS_NAMES = (
    "ray::_AutoscalingCoordinatorActor",
    "ray::_StatsActor",
    "ray::DashboardAgent",
    "ray::DatasetManager",
    "ray::EventQueue",
    "ray::PlacementGroupCleaner",
    "ray::SynchronizationActor",
    "ray::TrainController",
    "ray/_private/log_monitor.py",
    "ray/autoscaler/_private/monitor.py",
    "ray/dashboard/dashboard.py",
)


def lower_helper_priority() -> None:
    """Lower the priority of the helpers that descend from this process. A remote cluster has none."""
    if sys.platform != "linux":  # only there does each thread have a niceness
        return
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, OSError):
            executable_and_script = " ".join(process.cmdline()[:3])
            if any(name in executable_and_script for name in HELPER_PROCESS_NAMES):
                for thread in process.threads():
                    os.setpriority(os.PRIO_PROCESS, thread.id, LOWEST_PRIORITY)
