"""One Inspect task a file, beside its `Options`. A solver brings in torch, so it is imported late."""
