"""The error that a user can mend."""


class UserError(Exception):
    """Names the place, the cause and the way out. The command prints it without a traceback."""


class ResumableError(UserError):
    """Nothing is wrong with the input, so what the job has finished is kept for its next start."""


class LostRankError(UserError):
    """Follows from another rank's failure, whose own message is the one to read."""


class UnclearError(UserError):
    """The input can be read in two ways, and a key must say which. It is not bad, so `skip_bad` does not skip it."""


class StoreError(ResumableError):
    """An object store failed or refused. It says nothing about the file, so `skip_bad` does not skip it."""
