"""Winnow's benchmarks. docs/performance.md describes them, and shows the tables that they write."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
