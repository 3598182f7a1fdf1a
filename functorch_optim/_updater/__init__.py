"""The Updater, which drives any torch optimizer."""
