"""Turns files into typed facts. A reader judges nothing, and raises `Unreadable` with the cause."""
