"""Runs functions of tensors compiled, without ever changing what they compute."""
