"""The declaration of a sweep: fields, recipes, axes, options and user components."""
