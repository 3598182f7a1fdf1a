"""Derivatives through training: functions over the pure update, apart from the engine."""
