"""One step under any policy: rank, admit, size, hand over. Start reading at `policy`."""
