"""The front end for models that take text, photos or sound."""
