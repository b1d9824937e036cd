"""Image decoding, cropping and masking, with no neural network of its own."""
