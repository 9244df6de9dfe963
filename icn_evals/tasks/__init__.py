"""One Inspect task a file. Solvers are imported when a task is built, since they bring in torch."""
