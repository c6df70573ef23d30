"""Measurements on any layer or model, and the findings that follow from them."""
