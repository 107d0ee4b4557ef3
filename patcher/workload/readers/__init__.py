"""One reader for each trace format, and the parsing that they share."""
