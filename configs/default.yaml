# Every key at its default.
