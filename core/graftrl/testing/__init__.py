"""Checks for the authors of modules, learners, buffers and algorithms, to call from pytest."""

from graftrl.testing.probes import PROBES, probe
from graftrl.testing.subject import Noise
from graftrl.testing.suites import check_algorithm, check_buffer, check_learner, check_module
from graftrl.testing.verdict import CheckFailed

__all__ = [
    "PROBES",
    "CheckFailed",
    "Noise",
    "check_algorithm",
    "check_buffer",
    "check_learner",
    "check_module",
    "probe",
]
