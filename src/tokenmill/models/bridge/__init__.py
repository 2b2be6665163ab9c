"""Runs architectures that have no family here: transformers' own modules, over our cache, attention and products."""

try:
    import transformers  # noqa: F401
except ImportError as error:
    raise ImportError("this needs the transformers package: pip install tokenmill[transformers]") from error
