"""Helpers that several test areas share. Those of one area lie beside its tests."""
