"""Each sample's numbers, and the headline metrics. Nothing here needs the model."""

from icn_evals.scorers.grading import Grade, grade_reply
from icn_evals.scorers.injection import injection
from icn_evals.scorers.readings import icn, imitation, inversion, localization, logit, mismatch

__all__ = ["Grade", "grade_reply", "icn", "imitation", "injection", "inversion", "localization", "logit", "mismatch"]
