"""The two ways in which the suite refuses to go on."""


class InputError(ValueError):
    """An option, file or model cannot be used. The message names the cause and the remedy."""


class MeasurementError(RuntimeError):
    """The model ran, but a number from it would be wrong."""
