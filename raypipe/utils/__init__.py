"""Helpers without domain knowledge. This file imports nothing, because `device` imports torch."""
