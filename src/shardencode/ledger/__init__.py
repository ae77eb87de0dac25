"""The state that is kept beside the output, and the commit. Only this package knows where that state lives."""
