"""What the command reads: images, labels, class names and models."""
