"""Cursor's own models, through the bridge that ships in the `cursor-sdk` package."""
