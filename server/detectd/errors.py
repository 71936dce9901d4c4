"""Everything that detectd raises on purpose. A message gives the cause and what to do about it."""


class DetectdError(Exception):
    """`status` is the HTTP status of the reply; the other protocols translate it."""

    status = 500


class BadRequest(DetectdError):
    status = 400


class BadImage(BadRequest):
    """Empty, cut short, corrupt, or in no format that we decode."""


class Unauthorized(DetectdError):
    status = 401


class UnknownModel(DetectdError):
    status = 404


class TooLarge(DetectdError):
    status = 413


class Unavailable(DetectdError):
    """The request was sound, and may succeed if it is sent again."""

    status = 503


class Overloaded(Unavailable):
    pass


class ModelError(DetectdError):
    """A model's files cannot be found, read or run."""


class BackendError(DetectdError):
    """The runtime or the GPU failed, whatever the input."""
