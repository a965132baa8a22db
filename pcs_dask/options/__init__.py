"""Every option, in groups. The command line, job files and the Python functions all take these.

None means "not given": the stored value applies, or else the default.
"""
