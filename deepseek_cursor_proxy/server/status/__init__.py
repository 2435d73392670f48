"""The status page: what it shows, and the notices that tell the user what to do."""
