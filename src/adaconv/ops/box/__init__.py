"""Box convolution: sums over rectangles with learnable edges."""
