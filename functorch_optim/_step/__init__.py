"""The program of one step, and the pure update, which defines what a step means."""
