"""Private torch names and workarounds. Each file says why it exists, and a test pins it."""
