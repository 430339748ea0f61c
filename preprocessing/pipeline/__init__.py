"""The stages joined into a job, for the command and for a Beam pipeline of the user."""
