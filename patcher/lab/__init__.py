"""The tools that need no server: traces, the simulator, results and reports."""
