"""The release, which the build and each checkpoint record."""

__version__ = "0.2.0"
