"""Rounding weights to int8 and int4, and the matrix product that each backend has for them."""
