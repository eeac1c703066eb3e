"""Run compiled chat models."""
