"""A small convolutional network, adapted from five classes of Fashion-MNIST to the other five."""
