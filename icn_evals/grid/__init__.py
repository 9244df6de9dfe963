"""`icn-evals run`: models × tasks × datasets, on this machine or on a Ray cluster."""
