"""PopART's exceptions, under PopART's names."""


class popart_exception(Exception):
    """Anything that this API refuses."""


class popart_internal_exception(popart_exception):
    """A valid model could not be compiled."""


class popart_runtime_error(popart_exception):
    """A run could not start, or failed a check on the device."""


class OutOfMemoryException(popart_exception):
    """The model does not fit."""
