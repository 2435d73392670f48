"""Settings: declared once in `schema`, read from text by `formats`, and merged by `sources`."""
