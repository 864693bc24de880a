"""Lists, deletes, bundles and imports the sweeps of a results directory."""
