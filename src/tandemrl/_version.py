"""The release of tandemrl."""

__version__ = "0.1.0"
