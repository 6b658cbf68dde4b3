"""Stand-ins for Kubeflow's backend and Argo's controller. They know us by the compiled YAML alone.

They follow the engines' sources in what they cover, and refuse a key that they do not cover. `pods.py` says
what their `launch` function must do.
"""

from support.engines.argo import Argo, Schedule
from support.engines.kubeflow import Kubeflow, check_kubeflow_parameters
from support.engines.pods import DELETED, Container, Exit, Failed, Hung

ENGINES = {"kfp": Kubeflow, "argo": Argo}

__all__ = [
    "DELETED",
    "ENGINES",
    "Argo",
    "Container",
    "Exit",
    "Failed",
    "Hung",
    "Kubeflow",
    "Schedule",
    "check_kubeflow_parameters",
]
