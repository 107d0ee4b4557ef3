"""Search the policies and their knobs in the simulator."""
