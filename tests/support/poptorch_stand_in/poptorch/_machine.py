"""The host as the stand-in sees it."""

ipus = 16
taken = 0  # by other jobs, and by attached executors
compile_seconds = 0.0
compile_error = None  # raised after the bar has reached 100, as running out of memory is
step_error = None
executors = []
