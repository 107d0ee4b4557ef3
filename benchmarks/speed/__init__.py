"""How much CPU time and memory our code takes. Times are measured."""
