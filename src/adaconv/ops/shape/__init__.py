"""ShapeConv: a convolution whose kernel's mean and variation are weighted separately."""
