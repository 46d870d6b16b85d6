"""Launching on a GPU through the CUDA driver. Importing any of this leaves the driver untouched."""
