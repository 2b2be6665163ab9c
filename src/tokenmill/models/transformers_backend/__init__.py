"""Runs architectures that have no family here: transformers' own modules, over our cache, attention and products."""

try:
    import transformers  # noqa: F401
except ImportError as error:
    raise ImportError("transformers is missing: pip install tokenmill[transformers]") from error
