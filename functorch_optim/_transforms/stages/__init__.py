"""The stages that stand around an optimizer, such as clips, decay and rounding."""
