"""The hooked model. It knows no experiment, and nothing of Inspect."""
