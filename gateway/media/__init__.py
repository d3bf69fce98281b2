"""From what a client wrote for an image or a sound to its bytes. It knows no model."""
