"""`cubit check`: tests and times every implementation on this machine."""
