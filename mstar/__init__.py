"""An inference server for models that span several devices."""

__version__ = "0.1.0"
