"""Defines the asrun format: msgspec types, their codec, and the JSON Schemas generated from them."""
