"""Gelenbe's random neural network: forward pass, gradients and bounds."""
