"""Profiles that people look at."""

from ipu_dynamo.report.profile import Profile, profile

__all__ = ["Profile", "profile"]
