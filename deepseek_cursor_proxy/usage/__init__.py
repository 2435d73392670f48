"""Accounting. The request path fills in one Outcome; the log, totals, status page and traces only read it."""
