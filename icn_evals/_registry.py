"""What Inspect loads as the entry point. Every `inspect` command imports it, so it stays light."""
