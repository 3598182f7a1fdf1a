"""The built-in rules, one family a file, each beside its ready-made optimizer."""
