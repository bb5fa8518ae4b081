"""The DCNv3 and DCNv4 core: a weighted sum of displaced samples."""
