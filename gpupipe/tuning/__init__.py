"""Measuring, tuning and diagnosing pipelines."""
