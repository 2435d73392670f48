"""Which model answers, at which provider. Everything here is a value or a table, and does no I/O."""
