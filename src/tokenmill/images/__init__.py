"""From an image in a message to the tiles that a vision tower takes, and the text that stands for them."""

from .processor import ImageProcessor, Layout
from .reader import ImagePart, ImageReader, PreparedImage, PromptImage

__all__ = ["ImagePart", "ImageProcessor", "ImageReader", "Layout", "PreparedImage", "PromptImage"]
