"""Decides what of a graph OpenVINO may run, and writes that. Imported only where graphs are converted."""
