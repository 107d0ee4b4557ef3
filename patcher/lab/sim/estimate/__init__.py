"""A cost model from a model's config.json and a GPU's data sheet, with nothing measured."""
