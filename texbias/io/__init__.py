"""Files, directories, storage paths and threads. This package imports no other texbias package."""
