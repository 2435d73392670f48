"""A proxy that gives DeepSeek back the reasoning that Cursor drops.

Every module here is internal. docs/how-it-works.md follows one request through them.
"""

__version__ = "2.0.0"
