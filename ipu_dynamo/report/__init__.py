"""Profiles that people look at."""

from ipu_dynamo.report.profiling import Profile, profile
from ipu_dynamo.report.report import Report, load_profile

__all__ = ["Profile", "Report", "load_profile", "profile"]
