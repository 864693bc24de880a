"""Statistical methods: averages over seeds, the bootstrap and effect models."""
