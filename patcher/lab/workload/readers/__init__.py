"""One reader of tables and JSON rows, and the layouts that it knows."""
