"""The error that a user can mend."""


class UserError(Exception):
    """Names the place, the cause and the way out. The command prints it without a traceback."""


class LostRankError(UserError):
    """Follows from another rank's failure, whose own message is the one to read."""
