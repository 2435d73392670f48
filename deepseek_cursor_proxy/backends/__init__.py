"""A backend speaks one upstream protocol: Chat Completions, or that of Cursor's SDK bridge. See pipeline.Backend."""
