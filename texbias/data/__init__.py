"""From image files to augmented batches: dataset layouts, subset selection and loading."""
